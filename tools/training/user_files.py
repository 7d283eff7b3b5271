"""Reads a user's solver and net, and adapts their text to a run directory."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mscan.data_prep.errors import MscanError
from mscan.prototxt.schema import Message, NetParameter, SolverParameter
from mscan.tools.nets.caffe_files import parse_prototxt, read_text
from mscan.tools.nets.source_text import find_fields, set_field
from mscan.tools.runs.directory import SNAPSHOT_PREFIX, RunDirectory

# Fields that may change on resuming, and those that a run directory sets.
_MUTABLE_FIELDS = ("max_iter", "snapshot", "display", "net", "train_net", "snapshot_prefix")


def check_solver(solver: Message, path: Path) -> None:
    if solver.max_iter < 1:
        raise MscanError(f"{path}: max_iter is missing or below 1")
    if solver.snapshot_format == solver.HDF5:
        raise MscanError(f"{path}: snapshot_format: HDF5 cannot be resumed or extracted from; use BINARYPROTO")


def _find_net(reference: str, solver_path: Path) -> Path:
    """As in Caffe, the path starts at the working directory. The solver's directory is the fallback."""
    for path in (Path(reference), solver_path.parent / reference):
        if path.is_file():
            return path
    raise MscanError(f"{solver_path}: net: {reference} does not exist")


@dataclass(frozen=True)
class UserFiles:
    solver_path: Path
    solver_text: str
    solver: Message
    net_path: Path
    net_text: str
    net: Message

    @classmethod
    def read_files(cls, solver_path: Path) -> Self:
        solver_text = read_text(solver_path)
        solver = parse_prototxt(solver_text, SolverParameter, solver_path, allow_unknown_fields=True)
        check_solver(solver, solver_path)
        if not (solver.net or solver.train_net):
            raise MscanError(f"{solver_path}: the field net is missing; expected the path of the training net")
        net_path = _find_net(solver.net or solver.train_net, solver_path)
        net_text = read_text(net_path)
        net = parse_prototxt(net_text, NetParameter, net_path, allow_unknown_fields=True)
        if net.layers:
            raise MscanError(f"{net_path}: layers is Caffe's V1 format; convert it with upgrade_net_proto_text")
        if solver.test_net:
            raise MscanError(f"{solver_path}: test_net: put those layers in net, with include {{ phase: TEST }}")
        return cls(solver_path, solver_text, solver, net_path, net_text, net)

    def compute_digest(self) -> str:
        """Return a digest of the fields that must not change on resuming."""
        fields = [
            " ".join(text[start:end].split())
            for text in (self.solver_text, self.net_text)
            for name, start, end in find_fields(text)
            if name not in _MUTABLE_FIELDS
        ]
        return hashlib.sha256("\n".join(fields).encode()).hexdigest()

    def get_run_solver_text(self, run: RunDirectory) -> str:
        text = set_field(self.solver_text, "net" if self.solver.net else "train_net", run.net_path.name)
        text = set_field(text, "snapshot_prefix", SNAPSHOT_PREFIX.as_posix())
        return set_field(text, "snapshot_after_train", None)  # The last snapshot becomes the model.
