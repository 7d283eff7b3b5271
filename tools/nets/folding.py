"""Test-time BatchNorm: its statistics, and their folding into a convolution, for numpy and torch."""

from collections.abc import Iterable

from mscan.layers.arrays import Array
from mscan.prototxt.schema import Message, NetParameter
from mscan.tools.nets.caffe_files import Weights
from mscan.tools.nets.fused_layers import FoldedConvolution
from mscan.tools.nets.graph import Graph
from mscan.tools.nets.passes import apply_passes, fold_batch_norm


def compute_stored_statistics(blobs: list[Array]) -> tuple[Array, Array]:
    """Return BatchNorm's mean and variance, each (C,), from its three blobs. Before training, all are zero."""
    mean_sum, variance_sum, counter = blobs
    divisor = counter + (counter == 0)
    return mean_sum / divisor, variance_sum / divisor


def compute_folded_blobs(layer: FoldedConvolution, blobs: dict[str, list[Array]]) -> list[Array]:
    """Return the weights and biases of ``layer``."""
    weight, bias = blobs[layer.name]
    mean, variance = compute_stored_statistics(blobs[layer.norm.name])
    scale = (variance + layer.norm.eps) ** -0.5
    return [weight * scale[:, None, None, None], (bias - mean) * scale]


def fold_batch_norms(
    net: Message, graph: Graph, weights: Weights, output_names: Iterable[str]
) -> tuple[Message, Weights]:
    """Return an equivalent deploy net and weights, with each in-place BatchNorm folded into its convolution."""
    in_place_names = {message.name for message in net.layer if message.top == message.bottom}
    folded_weights = dict(weights)
    removed_names = set()
    for layer in apply_passes(graph, (fold_batch_norm,), output_names):
        if isinstance(layer, FoldedConvolution) and layer.norm.name in in_place_names:
            folded_weights[layer.name] = compute_folded_blobs(layer, weights)
            del folded_weights[layer.norm.name]
            removed_names.add(layer.norm.name)
    messages = [message for message in net.layer if message.name not in removed_names]
    return NetParameter(name=net.name, layer=messages), folded_weights
