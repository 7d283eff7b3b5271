"""Runs a deploy net with pycaffe. ``tools/extract.py`` and the workers of ``mscan extract`` share this module."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import numpy as np

from mscan.layers.preprocessing import preprocess_pixels
from mscan.layers.recorded_net import find_ancestor_indices, find_conflicting_layer, list_recorded_layers
from mscan.layers.solver_checks import read_lenient_prototxt
from mscan.prototxt.schema import NetParameter

Net = Any  # caffe.Net


def load_net(deploy_path: str | Path, weights_path: str | Path, gpu_index: int | None = None) -> Net:
    """Load a net in the TEST phase, on the CPU unless ``gpu_index`` is given."""
    import caffe  # On use, so that the caller can first set GLOG_minloglevel or redirect stdout.

    if gpu_index is not None:
        caffe.set_device(gpu_index)
        caffe.set_mode_gpu()
    return caffe.Net(str(deploy_path), caffe.TEST, weights=str(weights_path))


def check_weights(net: Net, weights_path: str | Path) -> None:
    """Raise ``ValueError`` for a layer that the file has no weights for, which Caffe silently leaves random."""
    layers = NetParameter.FromString(Path(weights_path).read_bytes()).layer
    missing_layers = set(net.params) - {layer.name for layer in layers if layer.blobs}
    if missing_layers:
        raise ValueError(f"{weights_path} has no weights for layer {min(missing_layers)!r}")


def check_deploy_net(deploy_path: Path, weights_path: Path) -> None:
    """Raise ``ValueError`` if the deploy net contradicts the layers that the weights were trained with."""
    layers = list_recorded_layers(NetParameter.FromString(weights_path.read_bytes()))
    trained_layers = [layers[index] for index in find_ancestor_indices(layers, ["feature"])]
    layer_name = find_conflicting_layer(read_lenient_prototxt(deploy_path, NetParameter), trained_layers)
    if layer_name:
        raise ValueError(f"{deploy_path}: layer {layer_name!r} differs from the one trained in {weights_path}")


def get_input_shape(net: Net) -> tuple[int, ...]:
    """Return (3, H, W) of the net's input."""
    return tuple(net.blobs[net.inputs[0]].data.shape[1:])


def compute_outputs(net: Net, pixels: np.ndarray, output_names: Sequence[str], batch_size: int = 1) -> list[np.ndarray]:
    """Preprocess images and run the net on them.

    Args:
        net: The result of ``load_net``.
        pixels: uint8 BGR (N, 3, H, W), with N >= 1.
        output_names: The blobs to return.
        batch_size: Images per forward pass. 1 is fastest on a CPU, where Caffe convolves image by image anyway and
            one image's feature maps fit in the cache.

    Returns:
        For each name, float32 (N, the blob's size per image).
    """
    input_blob = net.blobs[net.inputs[0]]
    batches: list[list[np.ndarray]] = [[] for _ in output_names]
    for start_index in range(0, len(pixels), batch_size):
        batch = pixels[start_index : start_index + batch_size]
        input_blob.reshape(*batch.shape)
        input_blob.data[...] = preprocess_pixels(batch)
        net.forward()
        for name, blob_batches in zip(output_names, batches):
            blob_batches.append(net.blobs[name].data.reshape(len(batch), -1).copy())  # A blob's data is a view.
    return [np.concatenate(blob_batches) for blob_batches in batches]
