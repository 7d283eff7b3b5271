"""Chooses where steps run: on a user's cluster, on several local GPUs, or sequentially in this process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from mscan.data_prep.errors import MscanError
from mscan.tools.engines.choice import Engine, require_extra
from mscan.tools.progress import format_duration, logger
from mscan.tools.reproduction.gpus import list_usable_gpus
from mscan.tools.reproduction.local import run_steps_locally
from mscan.tools.reproduction.steps import Step


@dataclass(frozen=True)
class Runner:
    cluster_address: str | None = None
    gpu_ids: tuple[str, ...] = ()  # without a cluster, the local GPUs in use

    @classmethod
    def from_engine(cls, engine: Engine, cluster_address: str | None = None) -> Self:
        """Use the cluster if there is one, and otherwise every local GPU that ``engine`` can use."""
        if cluster_address:
            require_extra("cluster", "--cluster", "distributed")
            return cls(cluster_address)
        gpu_ids = tuple(list_usable_gpus(engine))
        if len(gpu_ids) > 1:
            try:
                require_extra("cluster", f"using all {len(gpu_ids)} GPUs", "distributed", "cryptography")
            except MscanError as error:
                logger.info(f"Note: using one GPU; {error}")
                return cls(gpu_ids=gpu_ids[:1])
        return cls(gpu_ids=gpu_ids)

    def log_estimate(self, steps: Sequence[Step], list_steps: bool) -> None:
        """Log the number of unfinished steps and their estimated duration, and each step if ``list_steps``."""
        remaining_seconds = []
        for step in steps:
            status = "done"
            if not step.job.is_done():
                remaining_seconds.append(step.estimate_remaining_seconds())
                status = f"about {format_duration(remaining_seconds[-1])}"
            if list_steps:
                logger.info(f"  {step}: {status}")
        worker_count = max(1, len(self.gpu_ids))
        total_seconds = max([sum(remaining_seconds) / worker_count, *remaining_seconds])
        location = f"on {worker_count} GPUs" if worker_count > 1 else "on this machine"
        logger.info(
            f"{len(remaining_seconds)} of {len(steps)} steps to do. "
            f"Expect roughly {format_duration(total_seconds)} {location}."
        )

    def run_steps(self, steps: Sequence[Step]) -> None:
        if not self.cluster_address and len(self.gpu_ids) <= 1:
            run_steps_locally(steps)
            return
        from mscan.tools.reproduction import cluster  # Dask is optional.

        if self.cluster_address:
            cluster.run_steps_on_cluster(steps, self.cluster_address)
        else:
            cluster.run_steps_on_gpus(steps, self.gpu_ids)
