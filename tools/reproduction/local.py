"""Runs steps sequentially in this process."""

from collections.abc import Sequence

from mscan.tools.progress import logger
from mscan.tools.reproduction.steps import Step, is_skippable


def run_steps_locally(steps: Sequence[Step]) -> None:
    """Run ``steps``, which must be in dependency order."""
    for step_number, step in enumerate(steps, 1):
        logger.info(f"[{step_number}/{len(steps)}] {step}")
        if not is_skippable(step.job):
            step.job.run()
