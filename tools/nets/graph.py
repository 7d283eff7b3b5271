"""A net file as a graph of validated layers with known shapes. It needs neither Caffe nor PyTorch."""

import json
import math
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

from mscan.data_prep.errors import MscanError
from mscan.layers.batches import DataLayerConfig
from mscan.prototxt.recipe import INPUT_HEIGHT, INPUT_WIDTH
from mscan.prototxt.schema import TRAIN, LayerParameter, Message, NetParameter, ParamSpec
from mscan.tools.nets.caffe_files import Weights, read_prototxt
from mscan.tools.nets.fields import check_fields
from mscan.tools.nets.layer_types import BatchNorm, Layer, ScalarLayer, Shape
from mscan.tools.nets.parsing import get_layer_type, parse_layer

_PAPER_IMAGE_SHAPE = (3, INPUT_HEIGHT, INPUT_WIDTH)
_DATA_LAYER = "mscan.layers.shuffled_data.ShuffledData"
# A message such as pooling_param is checked with its layer type; Caffe ignores it on any other type.
_TYPE_FIELDS = " ".join(field.name for field in LayerParameter.DESCRIPTOR.fields if field.name.endswith("_param"))
_LAYER_FIELDS = "name type bottom top phase include param loss_weight " + _TYPE_FIELDS.replace("transform_param", "")


@dataclass(frozen=True)
class Blob:
    """One parameter array of a layer."""

    layer_name: str
    shape: Shape
    filler: Message | tuple[float, ...]  # a FillerParameter, or the initial values
    lr_mult: float
    decay_mult: float
    moving_average_fraction: float | None  # set only for BatchNorm's blobs

    @property
    def is_learned(self) -> bool:
        return self.moving_average_fraction is None


@dataclass
class Graph:
    name: str
    layers: list[Layer] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # each LayerParameter of the phase, inputs included
    blobs: list[Blob] = field(default_factory=list)  # in the order of a solverstate's history
    values: dict[str, str] = field(default_factory=dict)  # Caffe's blob name -> its last value
    shapes: dict[str, Shape] = field(default_factory=dict)  # by value
    inputs: tuple[str, ...] = ()
    data_config: DataLayerConfig | None = None
    loss_weights: dict[str, float] = field(default_factory=dict)  # by blob name, for each scalar output

    @property
    def input_shape(self) -> Shape:
        """(C, H, W) of one image."""
        return self.shapes[self.inputs[0]][1:]

    def get_shape(self, blob_name: str) -> Shape:
        return self.shapes[self.values[blob_name]]

    def get_blob_shapes(self) -> dict[str, list[Shape]]:
        shapes: dict[str, list[Shape]] = {}
        for blob in self.blobs:
            shapes.setdefault(blob.layer_name, []).append(blob.shape)
        return shapes

    def find_mismatched_layers(self, weights: Weights) -> list[str]:
        """Return the layers that ``weights`` omits or gives other shapes. Caffe would leave the former random."""
        layer_names = []
        for name, expected_shapes in self.get_blob_shapes().items():
            if [array.shape for array in weights.get(name, [])] != expected_shapes:
                layer_names.append(name)
        return layer_names

    def check_weights(self, weights: Weights, path: Path) -> None:
        if layer_names := self.find_mismatched_layers(weights):
            cause = f"no weights of the expected shape for layer {layer_names[0]}"
            raise MscanError(f"{path} is truncated or is not a {self.name} model: {cause}")


def load_graph(path: Path, phase: int) -> Graph:
    return build_graph(read_prototxt(path, NetParameter), phase, str(path))


def build_graph(net: Message, phase: int, origin: str = "the net", image_shape: Shape = _PAPER_IMAGE_SHAPE) -> Graph:
    """Return the layers of ``net`` in ``phase``. Whatever is not implemented is rejected by name.

    ``image_shape`` is (C, H, W) of the store that a data layer reads; an Input layer states its own shape.
    """
    graph = Graph(net.name)
    location = origin
    try:
        check_fields(net, "name layer input input_shape input_dim")
        for message in list_layer_messages(net):
            location = f"{origin}: layer {message.name!r}"
            for rule in message.include:
                check_fields(rule, "phase")
            if message.exclude:
                raise ValueError("the field exclude is not implemented")
            if is_in_phase(message, phase):
                _add_layer(graph, message, phase, image_shape)
                graph.messages.append(message)
    except (ValueError, TypeError, KeyError, IndexError, ZeroDivisionError) as error:
        raise MscanError(f"{location}: {error}") from error
    return graph


def list_layer_messages(net: Message) -> list[Message]:
    """Return the layers of ``net``. As in Caffe, the older ``input`` header becomes an Input layer."""
    if not net.input:
        return list(net.layer)
    shapes = [*net.input_shape, *({"dim": dimensions} for dimensions in batched(net.input_dim, 4))]
    return [LayerParameter(name="input", type="Input", top=net.input, input_param={"shape": shapes}), *net.layer]


def find_data_config(net: Message, phase: int, origin: str) -> DataLayerConfig:
    """Return the settings of the ShuffledData layer of ``phase``. They name the store, which gives the image shape."""
    sources = NetParameter(layer=[message for message in net.layer if not message.bottom])
    config = build_graph(sources, phase, origin).data_config
    if config is None:
        raise MscanError(f"{origin} has no ShuffledData layer to train from")
    return config


def is_in_phase(layer: Message, phase: int) -> bool:
    """Apply Caffe's include and exclude rules, at level 0 and with no stage."""

    def is_met(rule: Message) -> bool:
        has_phase = not rule.HasField("phase") or rule.phase == phase
        return has_phase and not rule.stage and rule.min_level <= 0 <= rule.max_level

    return any(map(is_met, layer.include)) if layer.include else not any(map(is_met, layer.exclude))


def _add_layer(graph: Graph, message: Message, phase: int, image_shape: Shape) -> None:
    check_fields(message, _LAYER_FIELDS)
    if message.HasField("phase") and message.phase != phase:
        raise ValueError("a phase other than the net's is not implemented; use include")
    if message.batch_norm_param.HasField("use_global_stats") and message.batch_norm_param.use_global_stats == (
        phase == TRAIN
    ):
        raise ValueError("use_global_stats that differs from the phase's default is not implemented")
    if any(message.name == earlier.name for earlier in graph.messages):
        raise ValueError("another layer has the same name")
    for name in message.bottom:
        if name not in graph.values:
            raise ValueError(f"no layer produces its bottom {name!r}")
    inputs = tuple(graph.values[name] for name in message.bottom)
    outputs = tuple(f"{name}@{message.name}" for name in message.top)
    layer = None
    if get_layer_type(message) in ("Input", _DATA_LAYER):
        if graph.inputs:
            raise ValueError("more than one input layer is not implemented")
        graph.inputs = outputs
        output_shapes = _parse_input(graph, message, image_shape)
    else:
        input_shapes = [graph.shapes[value] for value in inputs]
        layer = parse_layer(message, (message.name, inputs, outputs), input_shapes)
        output_shapes = layer.infer_shapes(input_shapes)
        if isinstance(layer, BatchNorm) and phase == TRAIN and math.prod(input_shapes[0]) == input_shapes[0][1]:
            raise ValueError("BatchNorm needs more than one value per channel; use a batch_size of at least 2")
        graph.layers.append(layer)
        _add_blobs(graph, layer, message, input_shapes)
    if len(output_shapes) != len(outputs):
        raise ValueError(f"expected {len(output_shapes)} tops, found {len(outputs)}")
    if any(size < 1 for shape in output_shapes for size in shape):
        raise ValueError(f"its top would be empty, with shape {output_shapes[0]}")
    graph.shapes.update(zip(outputs, output_shapes, strict=True))
    graph.values.update(zip(message.top, outputs, strict=True))
    if isinstance(layer, ScalarLayer):
        graph.loss_weights[message.top[0]] = next(iter(message.loss_weight), layer.default_loss_weight)
    elif any(message.loss_weight):
        raise ValueError(f"loss_weight on a {message.type} layer is not implemented")


def _parse_input(graph: Graph, message: Message, image_shape: Shape) -> list[Shape]:
    if message.type == "Input":
        return [tuple(shape.dim) for shape in message.input_param.shape]
    graph.data_config = DataLayerConfig(**json.loads(message.python_param.param_str))
    batch_size = graph.data_config.batch_size
    return [(batch_size, *image_shape), (batch_size,)]


def _add_blobs(graph: Graph, layer: Layer, message: Message, input_shapes: list[Shape]) -> None:
    fraction = layer.moving_average_fraction if isinstance(layer, BatchNorm) else None
    for index, (shape, filler) in enumerate(layer.describe_blobs(input_shapes)):
        spec = message.param[index] if index < len(message.param) else ParamSpec()
        check_fields(spec, "lr_mult decay_mult")
        graph.blobs.append(Blob(layer.name, shape, filler, spec.lr_mult, spec.decay_mult, fraction))
