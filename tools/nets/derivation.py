"""Derives a deploy net from a training net, or from the layers that a ``.caffemodel`` records."""

from pathlib import Path

from google.protobuf.unknown_fields import UnknownFieldSet

from mscan.data_prep.errors import MscanError
from mscan.layers.recorded_net import find_ancestor_indices, list_recorded_layers
from mscan.prototxt.nets import FEATURE_BLOB, THETA_BLOBS
from mscan.prototxt.recipe import MEAN_BGR, PIXEL_SCALE
from mscan.prototxt.schema import TEST, LayerParameter, Message, NetParameter
from mscan.prototxt.text import render_prototxt
from mscan.tools.nets.caffe_files import parse_prototxt
from mscan.tools.nets.graph import is_in_phase
from mscan.tools.nets.source_text import list_layers, quote_string

type SourceLayer = tuple[Message, str]  # a LayerParameter and its prototxt

_TRANSFORMING_TYPES = ("Data", "ImageData")


def derive_from_text(text: str, path: Path, image_size: tuple[int, int]) -> str:
    """Return the deploy net of the training net ``text``. The layers that it keeps are copied verbatim."""
    name = parse_prototxt(text, NetParameter, path, allow_unknown_fields=True).name
    layers = [(layer, block) for layer, block in list_layers(text) if is_in_phase(layer, TEST) or not layer.bottom]
    return _assemble_net(name, layers, path, image_size)


def derive_from_weights(net: Message, path: Path, image_size: tuple[int, int]) -> str:
    """Return the deploy net of a parsed ``.caffemodel``, which records the layers of the TRAIN phase."""
    layers = [(layer, _render_layer(layer)) for layer in list_recorded_layers(net)]
    for layer, _ in _select_ancestors(layers, path):
        messages = [layer, *(value for field, value in layer.ListFields() if field.name.endswith("_param"))]
        if any(len(UnknownFieldSet(message)) for message in messages):
            raise MscanError(f"{path}: layer {layer.name!r} has fields of a Caffe fork; put deploy.prototxt beside it")
    return _assemble_net(net.name, layers, path, image_size)


def _render_layer(layer: Message) -> str:
    return render_prototxt(NetParameter(layer=[layer])).rstrip()


def _select_ancestors(layers: list[SourceLayer], path: Path) -> list[SourceLayer]:
    """Return the layers that the outputs depend on."""
    if not any(FEATURE_BLOB in layer.top for layer, _ in layers):
        raise MscanError(f"{path}: no layer has top: {FEATURE_BLOB!r}; give that name to the blob to extract")
    indices = find_ancestor_indices([layer for layer, _ in layers], [FEATURE_BLOB, *THETA_BLOBS])
    return [layers[index] for index in indices]


def _assemble_net(name: str, layers: list[SourceLayer], path: Path, image_size: tuple[int, int]) -> str:
    ancestors = _select_ancestors(layers, path)
    body = [(layer, block) for layer, block in ancestors if layer.bottom or layer.type == "Parameter"]
    sources = [layer for layer, _ in ancestors if not layer.bottom and layer.type != "Parameter"]
    if not sources:
        raise MscanError(f"{path}: no data layer produces the bottom of layer {ancestors[0][0].name!r}")
    source = next((layer for layer in sources if is_in_phase(layer, TEST)), sources[0])
    available_blobs = {source.top[0]}
    for layer, _ in body:
        if missing_blobs := set(layer.bottom) - available_blobs:
            raise MscanError(f"{path}: layer {layer.name!r}: bottom {min(missing_blobs)!r} is not computed from images")
        available_blobs.update(layer.top)
    blocks = [*map(_render_layer, _build_input_layers(source, path, image_size)), *(block for _, block in body)]
    return "\n".join([f"name: {quote_string(name)}", *blocks, ""])


def _build_input_layers(source: Message, path: Path, image_size: tuple[int, int]) -> list[Message]:
    """Return an Input layer, then any layers that convert mscan's preprocessing to that of the data layer."""
    transform, blob = source.transform_param, source.top[0]
    for field_name in ("mean_file", "crop_size"):
        if transform.HasField(field_name):
            cause = f"extraction cannot reproduce {field_name}; use mean_value, and images of the net's input size"
            raise MscanError(f"{path}: layer {source.name!r}: {cause}")
    shape = {"dim": [1, 3, *image_size]}
    if source.type == "Input":
        shape = {"dim": [1, *source.input_param.shape[0].dim[1:]]}
    elif source.image_data_param.new_height:
        shape = {"dim": [1, 3, source.image_data_param.new_height, source.image_data_param.new_width]}
    input_layer = LayerParameter(name=source.name, type="Input", top=[blob], input_param={"shape": [shape]})
    means = tuple((list(transform.mean_value) or [0]) * 3)[:3]
    if source.type not in _TRANSFORMING_TYPES or (means, transform.scale) == (MEAN_BGR, PIXEL_SCALE):
        return [input_layer]
    input_layer.top[0] = f"{blob}/input"
    channels = [f"{blob}/{colour}" for colour in "bgr"]
    layers = [input_layer, LayerParameter(name=f"{blob}/slice", type="Slice", bottom=input_layer.top, top=channels)]
    for channel, mean, paper_mean in zip(channels, means, MEAN_BGR, strict=True):
        power = {"scale": transform.scale / PIXEL_SCALE, "shift": (paper_mean - mean) * transform.scale}
        layers.append(LayerParameter(name=channel, type="Power", bottom=[channel], top=[channel], power_param=power))
    return [*layers, LayerParameter(name=f"{blob}/concat", type="Concat", bottom=channels, top=[blob])]
