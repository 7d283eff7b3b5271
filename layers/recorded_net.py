"""Reads the layers that a ``.caffemodel`` records, and compares a deploy net with them."""

from __future__ import annotations

from typing import Iterable, Sequence

from mscan.prototxt.schema import LayerParameter, Message

_TRAINING_FIELDS = ("weight_filler", "bias_filler", "filler", "moving_average_fraction", "use_global_stats", "engine")


def list_recorded_layers(net: Message) -> list[Message]:
    """Return the layers of a parsed ``.caffemodel``, without blobs, phase rules or the Split layers Caffe adds."""
    original_names: dict[str, str] = {}
    layers = []
    for recorded in net.layer:
        if recorded.type == "Split" and recorded.name.endswith("_split"):
            original_names.update(dict.fromkeys(recorded.top, recorded.bottom[0]))
            continue
        layer = LayerParameter()
        layer.CopyFrom(recorded)
        for field_name in ("blobs", "phase", "include", "exclude", "loss_weight", "propagate_down"):
            layer.ClearField(field_name)
        layer.bottom[:] = [original_names.get(name, name) for name in recorded.bottom]
        layers.append(layer)
    return layers


def find_ancestor_indices(layers: list[Message], blob_names: Iterable[str]) -> list[int]:
    """Return the layers that ``blob_names`` depend on, without in-place dropout, which is the identity at test time."""
    required_blobs = set(blob_names)
    indices = []
    for index, layer in reversed(list(enumerate(layers))):
        if required_blobs.intersection(layer.top) and not (layer.type == "Dropout" and layer.top == layer.bottom):
            required_blobs.update(layer.bottom)
            indices.append(index)
    return indices[::-1]


def _describe_computation(layer: Message) -> tuple[str, dict[tuple[str, str], object]]:
    """Return the type of a layer, and the non-default parameters that affect its test-time output."""
    parameters = {
        (group.name, field.name): value
        for group, message in layer.ListFields()
        if group.name.endswith("_param")
        for field, value in message.ListFields()
        if field.name not in _TRAINING_FIELDS and value != field.default_value
    }
    return layer.type, parameters


def find_conflicting_layer(deploy_net: Message, trained_layers: Sequence[Message]) -> str | None:
    """Return one of ``trained_layers`` that ``deploy_net`` changes or skips.

    ``trained_layers`` starts with the data layer. ``deploy_net`` may end earlier, or append layers.
    """
    deploy_layers = {layer.name: layer for layer in deploy_net.layer}
    deploy_blobs = {name for layer in deploy_net.layer for name in layer.top}
    skipped_name = None
    for layer in trained_layers[1:]:
        if layer.name not in deploy_layers:
            skipped_name = skipped_name or str(layer.name)
            if layer.top == layer.bottom and layer.top[0] in deploy_blobs:
                return str(layer.name)
        elif skipped_name or _describe_computation(layer) != _describe_computation(deploy_layers[layer.name]):
            return skipped_name or str(layer.name)
    return None
