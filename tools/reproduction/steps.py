"""A step is a job and its dependencies. Steps are idempotent: a finished job is skipped, an interrupted one resumed."""

from dataclasses import dataclass
from pathlib import Path

from mscan.tools.extraction.job import ExtractJob
from mscan.tools.runs.directory import RunDirectory
from mscan.tools.training.job import TrainJob
from mscan.tools.training.preparation import PrepareJob

type Job = PrepareJob | TrainJob | ExtractJob

JOB_TYPES: dict[str, type[Job]] = {"prepare": PrepareJob, "train": TrainJob, "extract": ExtractJob}


def get_job_type_name(job: Job) -> str:
    return next(name for name, job_type in JOB_TYPES.items() if isinstance(job, job_type))


def is_skippable(job: Job) -> bool:
    """Return whether ``job`` need not run. A finished training runs again, to check the stored settings."""
    return not isinstance(job, TrainJob) and job.is_done()


@dataclass(frozen=True)
class Step:
    job: Job
    dependencies: tuple[Path, ...] = ()  # output paths of the steps that must finish first
    estimated_seconds: float = 0  # of the entire job

    def __str__(self) -> str:
        return f"{get_job_type_name(self.job)} {self.job.output_path.name}"

    def estimate_remaining_seconds(self) -> float:
        if isinstance(self.job, TrainJob):
            return self.estimated_seconds * (1 - RunDirectory(self.job.output_path).get_completed_fraction())
        return self.estimated_seconds
