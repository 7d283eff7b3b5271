"""Runs independent layers on separate CUDA streams, so that their small kernels overlap in the captured graph."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mscan.tools.nets.layer_types import Layer


def assign_stream_indices(layers: list[Layer]) -> dict[Layer, int]:
    """Return a stream index for each layer.

    A layer reuses a stream only if it depends on that stream's last layer, so sharing adds no false dependency.
    """
    producers = {value: layer for layer in layers for value in layer.outputs}
    ancestors: dict[Layer, set[Layer]] = {}
    last_layers: dict[int, Layer] = {}  # by stream index
    indices = {}
    for layer in layers:
        parents = {producers[value] for value in layer.inputs if value in producers}
        ancestors[layer] = parents.union(*(ancestors[parent] for parent in parents))
        candidates = [index for index, last_layer in last_layers.items() if last_layer in parents]
        candidates += [index for index, last_layer in last_layers.items() if last_layer in ancestors[layer]]
        indices[layer] = candidates[0] if candidates else len(last_layers)
        last_layers[indices[layer]] = layer
    return indices


class StreamSchedule:
    """Call ``fork_streams``, run each layer inside ``enter_layer``, then call ``join_streams``.

    Autograd runs each backward operation on the stream of its forward operation.
    """

    def __init__(self, layers: list[Layer]) -> None:
        self._indices = assign_stream_indices(layers)
        self._streams = [torch.cuda.Stream() for _ in set(self._indices.values())]
        self._events: dict[str, torch.cuda.Event] = {}  # by value

    def fork_streams(self, inputs: tuple[str, ...]) -> None:
        self._events = dict.fromkeys(inputs, torch.cuda.current_stream().record_event())

    @contextmanager
    def enter_layer(self, layer: Layer) -> Iterator[None]:
        stream = self._streams[self._indices[layer]]
        for value in layer.inputs:
            stream.wait_event(self._events[value])
        with torch.cuda.stream(stream):
            yield
        self._events.update(dict.fromkeys(layer.outputs, stream.record_event()))

    def join_streams(self) -> None:
        for stream in self._streams:
            torch.cuda.current_stream().wait_stream(stream)
