"""Runs ``caffe train``, or the PyTorch engine in its place, in a run directory, and monitors its log."""

import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass
from typing import IO

from mscan.data_prep import files
from mscan.data_prep.errors import MscanError
from mscan.layers.batches import FIRST_ITERATION_VARIABLE
from mscan.tools.engines.caffe.discovery import find_caffe
from mscan.tools.engines.choice import Engine
from mscan.tools.engines.processes import GLOG_VARIABLES, describe_failure, start_process
from mscan.tools.progress import Progress, logger
from mscan.tools.runs.directory import RunDirectory
from mscan.tools.runs.log import DIVERGENCE_THRESHOLD, LogEvent
from mscan.tools.training.holdout import HoldoutEvaluator

# On a slow machine the solver's own snapshots are hours apart, so request one after this time without any.
SNAPSHOT_TIMEOUT_SECONDS = 120
_MIN_FREE_BYTES = 2**20


class StartupError(MscanError):
    """The engine rejected the run before its first iteration."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True)
class EngineCommand:
    """An engine's training command, without the arguments ``-solver``, ``-snapshot`` and ``-weights``."""

    argv: list[str]
    environment: dict[str, str]


def build_engine_command(engine: Engine) -> EngineCommand:
    if engine.name == "torch":
        options = ["-device", engine.device, "-precision", engine.precision]
        return EngineCommand([sys.executable, "-m", "mscan.tools.engines.pytorch", *options], dict(os.environ))
    caffe = find_caffe()
    gpu_index = caffe.select_gpu(engine.device)
    options = [] if gpu_index is None else ["-gpu", str(gpu_index)]
    return EngineCommand([str(caffe.binary), "train", *options], caffe.get_environment())


def _start_engine(run: RunDirectory, command: EngineCommand, first_iteration: int) -> subprocess.Popen[str]:
    argv = [*command.argv, "-solver", run.solver_path.name]
    if first_iteration:
        argv += ["-snapshot", str(run.get_snapshot_path(first_iteration, "solverstate").relative_to(run.path))]
    elif run.start_weights_path.is_file():
        argv += ["-weights", run.start_weights_path.name]
    run.snapshot_directory.mkdir(exist_ok=True)
    return start_process(
        argv,
        cwd=run.path,
        env={**command.environment, **GLOG_VARIABLES, FIRST_ITERATION_VARIABLE: str(first_iteration)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )


class _EngineMonitor:
    """Copies an engine's output to the log. Prunes, requests and scores snapshots, and detects divergence."""

    def __init__(
        self,
        run: RunDirectory,
        first_iteration: int,
        log_file: IO[str],
        progress: Progress,
        holdout: HoldoutEvaluator | None,
    ) -> None:
        self._run = run
        self._log_file = log_file
        self._progress = progress
        self._holdout = holdout
        self._solver = run.read_solver()
        layers = run.read_net().layer if run.net_path.is_file() else []
        loss_weights = [weight for layer in layers for weight in layer.loss_weight]
        self._loss_threshold = DIVERGENCE_THRESHOLD * max([1, *loss_weights])
        self._log = run.read_log()
        self._log.rewind(first_iteration)
        self._recent_lines: deque[str] = deque(maxlen=100)
        self._last_snapshot_iteration = 0
        self._unscored_iterations: set[int] = set()
        if first_iteration and first_iteration not in self._log.holdout_map:
            self._schedule_scoring(first_iteration)
        self._reset_snapshot_deadline()

    def wait_for_engine(self, process: subprocess.Popen[str]) -> None:
        """Process the output until the engine exits. Raise ``MscanError`` unless it reached the last iteration."""
        try:
            self._process_output(process, is_stopping=False)
            exit_status = process.wait()
        except KeyboardInterrupt:
            logger.info("\nStopping at a snapshot. Repeat the command to resume.")
            # An engine that has logged nothing has nothing to save, and importing PyTorch can discard a SIGINT.
            if self._recent_lines:
                process.send_signal(signal.SIGINT)
            else:
                process.kill()
            self._process_output(process, is_stopping=True)
            raise
        finally:
            process.kill()
        # Caffe also exits with status 0 after SIGINT, so only the last snapshot shows that it has finished.
        if exit_status or self._last_snapshot_iteration != self._solver.max_iter:
            cause = self._describe_stop(exit_status)
            if exit_status > 0 or exit_status == -signal.SIGABRT:
                self._check_started(cause)
            raise MscanError(f"training stopped at iteration {self._log.iteration}: {cause} (see {self._run.log_path})")

    def _check_started(self, cause: str) -> None:
        if not self._log.loss and not self._run.list_snapshots():
            raise StartupError(f"{cause} (see {self._run.log_path})", cause)

    def _describe_stop(self, exit_status: int) -> str:
        if shutil.disk_usage(self._run.path).free < _MIN_FREE_BYTES:
            return "the disk is full"
        return describe_failure(self._recent_lines, exit_status) if exit_status else "the engine was interrupted"

    def _process_output(self, process: subprocess.Popen[str], is_stopping: bool) -> None:
        assert process.stdout
        for line in process.stdout:
            self._log_file.write(line)
            self._recent_lines.append(line)
            event = self._log.parse_line(line)
            if event is LogEvent.LOSS:
                self._check_divergence()
            if event is LogEvent.SNAPSHOT_START:
                self._handle_snapshot_start()
            elif event in (LogEvent.LOSS, LogEvent.ACCURACY):
                if is_stopping:  # The first SIGINT may have arrived before the engine installed its handler.
                    process.send_signal(signal.SIGINT)
                else:
                    self._score_snapshots()
                    self._request_snapshot_if_due(process)
                self._progress.update(self._log.iteration, self._log.format_status())

    def _check_divergence(self) -> None:
        loss = self._log.loss[self._log.iteration]
        # A loss that starts above the threshold is not a saturated softmax loss.
        initial_loss = next(iter(self._log.loss.values()))
        if not math.isfinite(loss) or initial_loss < self._loss_threshold <= loss:
            raise MscanError(
                f"{self._run.path} diverged at iteration {self._log.iteration} (loss {loss:g});"
                " train into a new directory with a lower --rate or base_lr"
            )

    def _handle_snapshot_start(self) -> None:
        self._last_snapshot_iteration = self._log.iteration
        self._run.prune_snapshots(self._log.iteration)
        self._schedule_scoring(self._log.iteration)
        self._reset_snapshot_deadline()

    def _reset_snapshot_deadline(self) -> None:
        self._snapshot_deadline = time.monotonic() + SNAPSHOT_TIMEOUT_SECONDS

    def _request_snapshot_if_due(self, process: subprocess.Popen[str]) -> None:
        # Do not send SIGHUP after the last iteration: it would terminate the exiting process.
        is_last_iteration = self._log.iteration + 1 >= self._solver.max_iter
        if time.monotonic() > self._snapshot_deadline and not is_last_iteration and hasattr(signal, "SIGHUP"):
            self._reset_snapshot_deadline()
            process.send_signal(signal.SIGHUP)

    def _schedule_scoring(self, iteration: int) -> None:
        """Queue a snapshot that is kept. The caller of ``run_engine`` scores the last one."""
        is_kept = self._solver.snapshot and iteration % self._solver.snapshot == 0
        if self._holdout and is_kept and iteration < self._solver.max_iter:
            self._unscored_iterations.add(iteration)

    def _score_snapshots(self) -> None:
        """Score the queued snapshots, which are complete once the engine logs again. The engine keeps running."""
        while self._holdout and self._unscored_iterations:
            iteration = min(self._unscored_iterations)
            self._unscored_iterations.remove(iteration)
            if line := self._holdout.log_scores(iteration):
                self._log.parse_line(line)
            # The unread output is now stale, and must not trigger a SIGHUP to an engine that may be exiting.
            self._reset_snapshot_deadline()


def run_engine(
    run: RunDirectory, command: EngineCommand, first_iteration: int, label: str, holdout: HoldoutEvaluator | None
) -> None:
    """Train from the snapshot at ``first_iteration`` (0: from the start) until the last snapshot is written."""
    max_iterations = run.read_solver().max_iter
    with (
        files.report_write_errors(run.log_path),
        run.log_path.open("a", buffering=1, encoding="utf-8") as log_file,
        Progress(label, max_iterations, first_iteration) as progress,
    ):
        monitor = _EngineMonitor(run, first_iteration, log_file, progress, holdout)
        with _start_engine(run, command, first_iteration) as process:
            monitor.wait_for_engine(process)
        progress.update(max_iterations)
