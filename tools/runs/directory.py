"""A run directory: nets, solver, settings, log and snapshots, and ``model.caffemodel`` once the run has finished."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mscan.data_prep import files
from mscan.data_prep.errors import MscanError
from mscan.prototxt.schema import TRAIN, Message, NetParameter, SolverParameter, SolverState
from mscan.tools.nets import caffe_files
from mscan.tools.nets.graph import is_in_phase
from mscan.tools.progress import logger
from mscan.tools.runs.log import TrainingLog, read_log
from mscan.tools.runs.settings import Settings

# Relative to the run directory, which is the engine's working directory. So a run can be moved.
SNAPSHOT_PREFIX = Path("snapshots/mscan")
_LEARNED_TYPES = ("Convolution", "InnerProduct", "BatchNorm", "Scale", "PReLU")
_SOLVER_STATE_NAME = re.compile(rf"{SNAPSHOT_PREFIX.name}_iter_(\d+)\.solverstate")


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def from_weights_path(cls, weights_path: Path) -> Self:
        """Return the directory of the run that a snapshot or a ``model.caffemodel`` would belong to."""
        directory = weights_path.parent
        return cls(directory.parent if directory.name == SNAPSHOT_PREFIX.parent.name else directory)

    @property
    def net_path(self) -> Path:
        return self.path / "train_val.prototxt"

    @property
    def solver_path(self) -> Path:
        return self.path / "solver.prototxt"

    @property
    def deploy_path(self) -> Path:
        return self.path / "deploy.prototxt"

    @property
    def settings_path(self) -> Path:
        return self.path / "settings.json"

    @property
    def start_weights_path(self) -> Path:
        return self.path / "start.caffemodel"

    @property
    def log_path(self) -> Path:
        return self.path / "train.log"

    @property
    def weights_path(self) -> Path:
        return self.path / "model.caffemodel"

    @property
    def lock_path(self) -> Path:
        return self.path / ".lock"

    @property
    def snapshot_directory(self) -> Path:
        return self.path / SNAPSHOT_PREFIX.parent

    def get_snapshot_path(self, iteration: int, suffix: str = "caffemodel") -> Path:
        return self.path / f"{SNAPSHOT_PREFIX}_iter_{iteration}.{suffix}"

    def is_run(self) -> bool:
        return self.settings_path.is_file() and self.deploy_path.is_file()

    def is_finished(self) -> bool:
        return self.weights_path.is_file()

    def read_settings(self) -> Settings:
        return Settings.read_file(self.settings_path)

    def read_solver(self) -> Message:
        return caffe_files.read_prototxt(self.solver_path, SolverParameter, allow_unknown_fields=True)

    def read_net(self) -> Message:
        return caffe_files.read_prototxt(self.net_path, NetParameter, allow_unknown_fields=True)

    def read_log(self) -> TrainingLog:
        return read_log(self.log_path) if self.log_path.is_file() else TrainingLog()

    def list_snapshots(self) -> list[int]:
        """Return the iterations that have a solverstate file, valid or not, newest first."""
        matches = (_SOLVER_STATE_NAME.fullmatch(path.name) for path in self.snapshot_directory.glob("*"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def get_completed_fraction(self) -> float:
        """Return the fraction of the iterations that the newest snapshot covers."""
        iterations = self.list_snapshots()
        return iterations[0] / self.read_solver().max_iter if iterations else 0.0

    def check_snapshot(self, iteration: int) -> None:
        """Raise ``MscanError`` for an incomplete snapshot. Caffe neither writes atomically nor detects truncation."""
        weights_path = self.get_snapshot_path(iteration)
        state_path = self.get_snapshot_path(iteration, "solverstate")
        for path in (weights_path, state_path):
            if not path.is_file():
                raise MscanError(f"{path} is missing")
        weights = caffe_files.read_weights(weights_path)
        state = caffe_files.read_binary_message(state_path, SolverState)
        history = caffe_files.decode_blobs(state.history, state_path)
        recorded_names = {layer.name for layer in caffe_files.read_binary_message(weights_path, NetParameter).layer}
        layers = [layer for layer in self.read_net().layer if is_in_phase(layer, TRAIN)]
        if not weights or any(layer.type in _LEARNED_TYPES and layer.name not in recorded_names for layer in layers):
            raise MscanError(f"{weights_path} is truncated")
        if not history or not state.HasField("current_step"):  # Its last field.
            raise MscanError(f"{state_path} is truncated")

    def find_latest_valid_snapshot(self) -> int:
        """Return its iteration, or 0 if there is none."""
        for iteration in self.list_snapshots():
            try:
                self.check_snapshot(iteration)
            except MscanError as error:
                logger.warning(f"Skipping a snapshot: {error}")
            else:
                return iteration
        return 0

    def prune_snapshots(self, current_iteration: int) -> None:
        """Delete the snapshots before ``current_iteration`` that are not at a multiple of the solver's interval.

        An unfinished run keeps the newest of those, since the snapshot at ``current_iteration`` may be incomplete.
        """
        interval = self.read_solver().snapshot
        unscheduled_iterations = [
            iteration
            for iteration in self.list_snapshots()
            if iteration < current_iteration and not (interval and iteration % interval == 0)
        ]
        keep_count = 0 if self.is_finished() else 1
        for iteration in unscheduled_iterations[keep_count:]:
            for suffix in ("solverstate", "caffemodel"):
                self.get_snapshot_path(iteration, suffix).unlink(missing_ok=True)

    def publish_snapshot(self, iteration: int) -> None:
        """Copy the snapshot at ``iteration`` to ``model.caffemodel``, which marks the run as finished."""
        self.check_snapshot(iteration)
        files.write_bytes(self.weights_path, self.get_snapshot_path(iteration).read_bytes())
        self.prune_snapshots(iteration)
