"""Writes the engine's log in Caffe's format."""

import os
import sys
import time
from collections import deque
from datetime import datetime

import torch
from torch import Tensor

from mscan.tools.engines.pytorch.settings import compute_learning_rate
from mscan.tools.engines.pytorch.solver import Solver


def write_log(*lines: str) -> None:
    """Write lines with glog's prefix, which Caffe's parse_log.py needs."""
    prefix = f"I{datetime.now():%m%d %H:%M:%S.%f} {os.getpid()} solver.py]"
    sys.stderr.write("".join(f"{prefix} {line}\n" for line in lines))


def _format_outputs(net_name: str, outputs: dict[str, float]) -> list[str]:
    return [f"    {net_name} net output #{index}: {name} = {outputs[name]:g}" for index, name in enumerate(outputs)]


def log_validation(solver: Solver) -> None:
    write_log(f"Iteration {solver.iteration}, Testing net (#0)", *_format_outputs("Test", solver.run_validation()))


class LossLogger:
    """Logs the mean loss of the last ``average_loss`` steps.

    On a GPU each entry is written one display interval late, so that waiting for it never empties the GPU's queue.
    """

    def __init__(self, solver: Solver) -> None:
        self._solver = solver
        self._recent_outputs: deque[Tensor] = deque(maxlen=solver.settings.average_loss)
        self._pending_entry: tuple[int, Tensor, torch.cuda.Event] | None = None
        self._last_time = time.perf_counter()
        self._last_iteration = solver.iteration - 1

    def record_step(self, outputs: Tensor, should_display: bool) -> None:
        """``outputs`` is the result of the ``Solver.run_step`` that has just returned."""
        self._recent_outputs.append(outputs)
        if not should_display:
            return
        self.flush()
        iteration = self._solver.iteration - 1
        host_outputs = torch.stack(list(self._recent_outputs)).to("cpu", non_blocking=True)
        if outputs.is_cuda:
            self._pending_entry = iteration, host_outputs, torch.cuda.current_stream().record_event()
        else:
            self._write_entry(iteration, host_outputs)

    def flush(self) -> None:
        if self._pending_entry:
            iteration, host_outputs, copy_event = self._pending_entry
            self._pending_entry = None
            copy_event.synchronize()
            self._write_entry(iteration, host_outputs)

    def _write_entry(self, iteration: int, recent_outputs: Tensor) -> None:
        now = time.perf_counter()
        speed = (iteration - self._last_iteration) / (now - self._last_time)
        self._last_time, self._last_iteration = now, iteration
        last_outputs = dict(zip(self._solver.graph.loss_weights, recent_outputs[-1, 1:].tolist(), strict=True))
        write_log(
            f"Iteration {iteration} ({speed:g} iter/s), loss = {recent_outputs[:, 0].mean().item():g}",
            *_format_outputs("Train", last_outputs),
            f"Iteration {iteration}, lr = {compute_learning_rate(self._solver.settings, iteration):g}",
        )
