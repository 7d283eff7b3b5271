"""Runs one job in a child process, which reads it from stdin as JSON.

The child has its own environment (GPU, thread counts) and main thread (signal handlers), which a Dask task has not.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec

from mscan.data_prep.errors import MscanError
from mscan.tools.engines.memory import retain_freed_memory
from mscan.tools.engines.processes import describe_failure, start_process
from mscan.tools.exit_status import exit_on_error
from mscan.tools.reproduction.steps import JOB_TYPES, Job, get_job_type_name, is_skippable

_ERROR_PREFIX = "mscan: "


def encode_job(job: Job) -> str:
    fields = msgspec.to_builtins(job, enc_hook=os.fspath)
    return json.dumps({"type": get_job_type_name(job), "fields": fields})


def decode_job(encoded_job: str) -> Job:
    content = json.loads(encoded_job)
    return msgspec.convert(content["fields"], JOB_TYPES[content["type"]], dec_hook=lambda _, text: Path(text))


def start_job_process(environment: Mapping[str, str]) -> subprocess.Popen[str]:
    """Start a child that waits for its job.

    It is killed with the calling thread, which releases its run directory for another worker. It has its own session,
    so that a terminal's Ctrl-C does not reach it in addition to the runner's SIGINT and abort the last snapshot.
    """
    return start_process(
        [sys.executable, "-m", "mscan.tools.reproduction.job_process"],
        env=environment,
        start_new_session=True,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    )


def run_job_in_process(process: subprocess.Popen[str], encoded_job: str) -> None:
    """Send the job to ``process`` and wait for it to exit. Raise its error as ``MscanError``."""
    log_lines = process.communicate(encoded_job)[1].splitlines()
    if process.returncode == 0:
        return
    messages = [line.removeprefix(_ERROR_PREFIX) for line in log_lines if line.startswith(_ERROR_PREFIX)]
    raise MscanError(messages[-1] if messages else describe_failure(log_lines, process.returncode))


def main() -> None:
    with exit_on_error():
        job = decode_job(sys.stdin.read())
        retain_freed_memory()
        if not is_skippable(job):
            job.run()


if __name__ == "__main__":
    main()
