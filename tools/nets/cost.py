"""Counts a net's parameters and arithmetic."""

import math
from dataclasses import dataclass

from mscan.tools.nets.graph import Graph
from mscan.tools.nets.layer_types import Convolution, InnerProduct


@dataclass(frozen=True)
class Cost:
    parameter_count: int  # learned values; BatchNorm's statistics are excluded
    multiply_add_count: int  # for one image, in convolutions and FC layers

    @property
    def flop_count(self) -> int:
        return 2 * self.multiply_add_count


def compute_cost(graph: Graph) -> Cost:
    parameter_count = sum(math.prod(blob.shape) for blob in graph.blobs if blob.is_learned)
    blob_shapes = graph.get_blob_shapes()
    multiply_add_count = 0
    for layer in graph.layers:
        if isinstance(layer, Convolution | InnerProduct):
            pixel_count = math.prod(graph.shapes[layer.outputs[0]][2:])
            multiply_add_count += pixel_count * math.prod(blob_shapes[layer.name][0])
    return Cost(parameter_count, multiply_add_count)
