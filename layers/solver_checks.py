"""Checks for mistakes that Caffe ignores, or reports only after training has started.

Caffe shows a layer neither its solver nor the rest of its net, so the data layer finds them on the command line.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from google.protobuf import text_format

from mscan.prototxt.schema import Message, NetParameter, SolverParameter

_COMMAND_LINE_PATH = Path("/proc/self/cmdline")


def read_lenient_prototxt(path: str | Path, message_class: Message) -> Message:
    """Parse a file that Caffe has accepted, skipping the fields of a fork."""
    return text_format.Merge(Path(path).read_text(encoding="utf-8"), message_class(), allow_unknown_field=True)


def read_running_solver() -> tuple[Message, Message] | None:
    """Return the solver and the training net of this process, if it is ``caffe train`` on Linux."""
    command_line = os.fsdecode(_COMMAND_LINE_PATH.read_bytes()) if _COMMAND_LINE_PATH.is_file() else ""
    match = re.search(r"\0--?solver[=\0]([^\0]+)", command_line)
    if not match or "train" not in command_line.split("\0"):
        return None
    solver = read_lenient_prototxt(match[1], SolverParameter)
    net_path = solver.net or solver.train_net
    if net_path:
        return solver, read_lenient_prototxt(net_path, NetParameter)
    return solver, solver.net_param if solver.HasField("net_param") else solver.train_net_param


def check_snapshot_format(solver: Message, net: Message) -> None:
    """Caffe aborts at the first HDF5 snapshot of a layer whose name contains a slash."""
    names = [layer.name for layer in net.layer if "/" in layer.name]
    if names and solver.snapshot_format == solver.HDF5:
        raise ValueError(f"snapshot_format: HDF5 cannot store the layer name {names[0]!r}; use BINARYPROTO")


def check_classifier_size(net: Message, label_blob: str, class_count: int) -> None:
    """Caffe's softmax loss reads out of bounds for a label that the classifier has no output for."""
    scored_blobs = {
        layer.bottom[0] for layer in net.layer if list(layer.bottom[1:]) == [label_blob] and _is_softmax(layer)
    }
    for layer in net.layer:
        output_count = layer.inner_product_param.num_output
        if layer.type == "InnerProduct" and layer.top[0] in scored_blobs and output_count < class_count:
            raise ValueError(
                f"layer {layer.name!r} has num_output {output_count}, but the store has {class_count} classes"
            )


def _is_softmax(layer: Message) -> bool:
    return bool(layer.type == "SoftmaxWithLoss" or layer.python_param.layer == "SmoothedSoftmaxLoss")
