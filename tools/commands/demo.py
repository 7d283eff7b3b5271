"""Draw a small set of synthetic pedestrians, then prepare it, train body, part and fusion, extract, evaluate and
write a report. It takes a few minutes on two cores. Repeating the command resumes it."""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from mscan.tools.commands import arguments
from mscan.tools.engines.choice import Engine

if TYPE_CHECKING:
    from mscan.tools.reproduction.steps import Job

_HEADER = ("synthetic data", "single rank-1", "single mAP", "multiple rank-1", "multiple mAP")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", type=Path, default=Path("mscan-demo"), help="the output directory (default: mscan-demo)"
    )
    arguments.add_engine_options(parser)


def _format_command(job: Job) -> str:
    """Return the command line that is equivalent to one of the demo's jobs."""
    from mscan.tools.extraction.job import ExtractJob
    from mscan.tools.training.job import TrainJob
    from mscan.tools.training.preparation import PrepareJob

    argv: list[object]
    match job:
        case PrepareJob():
            argv = ["prepare", job.dataset.name, job.source]
        case TrainJob():
            argv = ["train", job.model, job.store_path]
            for name, value in job.overrides.items():
                argv += [arguments.format_flag(name), value]
            argv += ["--weights", *job.weights] if job.weights else []
        case ExtractJob():
            argv = ["extract", job.model, job.source]
            argv += ["--overwrite"] if job.overwrite else []
    if not isinstance(job, PrepareJob) and job.engine != Engine():
        argv += ["--engine", job.engine.name, "--device", job.engine.device, "--precision", job.engine.precision]
    return shlex.join(map(str, ["mscan", *argv, "--out", job.output_path]))


def run_command(args: argparse.Namespace) -> None:
    from mscan.tools.engines.memory import retain_freed_memory
    from mscan.tools.progress import logger
    from mscan.tools.reproduction.demo import REPORT_FILE, run_demo
    from mscan.tools.tables import format_table

    retain_freed_memory()
    scores_by_run = run_demo(
        args.out, arguments.create_engine(args), lambda job: logger.info(f"\n$ {_format_command(job)}")
    )
    rows = []
    for name, scores_by_mode in scores_by_run.items():
        percentages = [scores.get_percentage(key) for scores in scores_by_mode.values() for key in ("rank1", "mAP")]
        rows.append([name, *(f"{percentage:.1f}" for percentage in percentages)])
    print(f"\n{format_table(_HEADER, rows)}\n")
    print("These scores are synthetic: the images are drawings, so the scores cannot be compared with the paper's.")
    print(f"Report: {args.out / REPORT_FILE}")
