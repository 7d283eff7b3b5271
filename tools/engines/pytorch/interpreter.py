"""Runs a graph on tensors."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from mscan.tools.engines.pytorch.operations import Blobs, Operations
from mscan.tools.engines.pytorch.streams import StreamSchedule
from mscan.tools.nets.graph import Graph
from mscan.tools.nets.passes import INFERENCE_PASSES, Pass, apply_passes


class Interpreter:
    """Computes the blobs ``output_names`` of ``graph``, after rewriting it with ``passes``.

    Unless ``training``, it is thread-safe, and ``blobs`` must not change while it is in use. With ``use_streams``,
    independent layers run on separate CUDA streams, and ``finish_step`` must follow each backward pass.
    """

    def __init__(
        self,
        graph: Graph,
        blobs: Blobs,
        output_names: Sequence[str],
        dtype: torch.dtype,
        training: bool = False,
        passes: Sequence[Pass] = INFERENCE_PASSES,
        use_streams: bool = False,
    ) -> None:
        self.layers = apply_passes(graph, passes, output_names)
        self.operations = Operations(self.layers, blobs, dtype, training)
        self._inputs = graph.inputs
        self._outputs = [graph.values[name] for name in output_names]
        self._schedule = StreamSchedule(self.layers) if use_streams else None
        self._retained_values: dict[str, Tensor] = {}
        self._last_consumers = {value: layer for layer in self.layers for value in layer.inputs}
        for value in self._outputs:
            self._last_consumers.pop(value, None)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the outputs, in the order of ``output_names``."""
        values = dict(zip(self._inputs, inputs, strict=True))
        schedule = self._schedule
        if schedule:
            schedule.fork_streams(self._inputs)
            # The allocator reuses memory in stream order, so values that other streams read must outlive backward.
            self._retained_values = values
        for layer in self.layers:
            with schedule.enter_layer(layer) if schedule else nullcontext():
                output = self.operations.run_layer(layer, [values[value] for value in layer.inputs])
            values.update(zip(layer.outputs, output if isinstance(output, tuple) else (output,), strict=True))
            for value in set(layer.inputs):
                if not schedule and self._last_consumers.get(value) is layer:
                    del values[value]
        if schedule:
            schedule.join_streams()
        return [values[value] for value in self._outputs]

    def finish_step(self) -> None:
        """Make the current stream wait for the backward pass, and release the values retained for it."""
        if self._schedule:
            self._schedule.join_streams()
        self._retained_values = {}
