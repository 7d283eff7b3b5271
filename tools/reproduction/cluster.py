"""Runs steps on Dask workers: a user's cluster, or one local worker per GPU.

Workers need mscan, and must see the datasets and the output directory at the client's paths.
"""

import logging
import os
import signal
import subprocess
import uuid
from collections.abc import Sequence
from contextlib import suppress
from graphlib import TopologicalSorter

import dask
from distributed import Client, Future, KilledWorker, Scheduler, Security, SpecCluster, Worker, get_worker, wait

from mscan.data_prep.errors import MscanError
from mscan.tools.progress import logger
from mscan.tools.reproduction.gpus import VISIBLE_DEVICES_VARIABLE
from mscan.tools.reproduction.job_process import encode_job, run_job_in_process, start_job_process
from mscan.tools.reproduction.steps import Step, get_job_type_name

_LOOPBACK_HOST = "127.0.0.1"
_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_POLL_INTERVAL_SECONDS = 5
_SNAPSHOT_TIMEOUT_SECONDS = 60

# In a worker: the child process of each running task, by task key.
_job_processes: dict[str, subprocess.Popen[str]] = {}


def build_job_environment(worker: Worker, gpu_ids: Sequence[str] = ()) -> dict[str, str]:
    """Return the environment of a job on ``worker``. A local worker's name is its index into ``gpu_ids``."""
    environment = dict(os.environ)
    if worker.nanny:  # The nanny sets OMP_NUM_THREADS=1 and similar, which would limit a training to one core.
        for name, nanny_value in dask.config.get("distributed.nanny.pre-spawn-environ").items():
            if environment.get(name) == str(nanny_value):
                del environment[name]
    if gpu_ids:
        environment[VISIBLE_DEVICES_VARIABLE] = gpu_ids[worker.name]
    return environment


def _run_task(task_key: str, encoded_job: str, gpu_ids: Sequence[str]) -> None:
    with start_job_process(build_job_environment(get_worker(), gpu_ids)) as process:
        _job_processes[task_key] = process
        try:
            run_job_in_process(process, encoded_job)
        finally:
            _job_processes.pop(task_key, None)


def _interrupt_tasks(task_keys: Sequence[str]) -> list[str]:
    """Send one SIGINT to each of the tasks that runs in this worker's process. Return their keys."""
    interrupted_keys = []
    for task_key in task_keys:
        if process := _job_processes.pop(task_key, None):
            process.send_signal(signal.SIGINT)
            interrupted_keys.append(task_key)
    return interrupted_keys


def _stop_jobs(client: Client, futures: Sequence[Future]) -> None:
    """Interrupt running jobs, and wait until trainings have written a snapshot."""
    logger.info("Stopping the running jobs. The same command resumes them.")
    with suppress(OSError):  # A timeout or a lost scheduler must not replace the original error.
        keys_by_worker = client.run(_interrupt_tasks, [future.key for future in futures], on_error="ignore")
        interrupted_keys = {key for keys in keys_by_worker.values() for key in keys}
        wait([future for future in futures if future.key in interrupted_keys], _SNAPSHOT_TIMEOUT_SECONDS)


def _submit_step(client: Client, step: Step, gpu_ids: Sequence[str]) -> Future:
    task_key = f"{get_job_type_name(step.job)}-{uuid.uuid4().hex}"
    return client.submit(_run_task, task_key, encode_job(step.job), gpu_ids, key=task_key)


def _wait_for_any(futures: Sequence[Future]) -> list[Future]:
    """Return the finished futures; none after the poll interval, so that the caller notices new workers."""
    with suppress(TimeoutError):
        wait(futures, _WORKER_POLL_INTERVAL_SECONDS, return_when="FIRST_COMPLETED")
    return [future for future in futures if future.done()]


def _schedule_steps(client: Client, steps: Sequence[Step], gpu_ids: Sequence[str] = ()) -> None:
    """Keep one ready step on each worker thread until all have finished.

    Dask is not given the dependencies: it would queue the trainings on the worker that prepared their store.
    """
    steps_by_output = {step.job.output_path: step for step in steps}
    sorter = TopologicalSorter({path: step.dependencies for path, step in steps_by_output.items()})
    sorter.prepare()
    ready_steps: list[Step] = []
    running_steps: dict[Future, Step] = {}
    completed_count = 0
    try:
        while sorter.is_active():
            ready_steps += [steps_by_output[path] for path in sorter.get_ready()]
            ready_steps.sort(key=lambda step: step.estimated_seconds)  # Longest first shortens the total time.
            thread_count = max(1, sum(client.nthreads().values()))
            while ready_steps and len(running_steps) < thread_count:
                step = ready_steps.pop()
                running_steps[_submit_step(client, step, gpu_ids)] = step
                logger.info(f"{step}: started")
            for future in _wait_for_any(list(running_steps)):
                step = running_steps.pop(future)
                try:
                    future.result()
                except (MscanError, KilledWorker) as error:
                    raise MscanError(f"{step}: {error}") from error
                sorter.done(step.job.output_path)
                completed_count += 1
                logger.info(f"[{completed_count}/{len(steps)}] {step}: done")
    finally:
        if running_steps:
            _stop_jobs(client, list(running_steps))


def _silence_dask() -> None:
    logging.getLogger("distributed").setLevel(logging.CRITICAL)


def run_steps_on_cluster(steps: Sequence[Step], address: str) -> None:
    """Run ``steps`` on the workers of the scheduler at ``address``."""
    _silence_dask()
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise MscanError(f"--cluster {address}: cannot connect to a Dask scheduler") from error
    with client, client.as_current():
        logger.info(f"{len(client.nthreads())} workers at {address}.")
        _schedule_steps(client, steps)


def run_steps_on_gpus(steps: Sequence[Step], gpu_ids: Sequence[str]) -> None:
    """Run ``steps`` on a loopback cluster with one single-threaded worker per entry of ``gpu_ids``.

    The workers are threads of this process, since each job has its own process. Dask runs whatever it is sent, so
    connections need a temporary TLS certificate that other users of the machine do not have.
    """
    _silence_dask()
    security = Security.temporary()
    server_options = {
        "host": _LOOPBACK_HOST,
        "protocol": "tls",
        "security": security,
        "dashboard": False,
        "dashboard_address": f"{_LOOPBACK_HOST}:0",
    }
    scheduler_spec = {"cls": Scheduler, "options": {**server_options, "port": 0}}
    worker_spec = {"cls": Worker, "options": {**server_options, "nthreads": 1, "memory_limit": 0}}
    worker_specs = dict.fromkeys(range(len(gpu_ids)), worker_spec)
    with (
        dask.config.set({"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}),
        SpecCluster(worker_specs, scheduler_spec, security=security) as cluster,
        Client(cluster, set_as_default=False) as client,
        client.as_current(),
    ):
        client.wait_for_workers(len(gpu_ids))
        _schedule_steps(client, steps, gpu_ids)
