"""Converts a ``LayerParameter`` to a layer class. Whatever is not implemented raises ``ValueError`` with its name."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Literal

from mscan.layers import constraints
from mscan.layers.param_str import parse_param_str
from mscan.prototxt.schema import FillerParameter, Message
from mscan.tools.nets import layer_types as types
from mscan.tools.nets.fields import check_fields
from mscan.tools.nets.layer_types import Layer, Shape

type Wiring = tuple[str, tuple[str, ...], tuple[str, ...]]  # the fields of ``Layer``: name, inputs, outputs

_CONSTRAINTS: dict[str, Callable[..., constraints.LossAndGradient]] = {
    "mscan.layers.center_loss.CenterLoss": constraints.compute_center_loss,
    "mscan.layers.positive_scale_loss.PositiveScaleLoss": constraints.compute_positive_scale_loss,
    "mscan.layers.inside_loss.InsideLoss": constraints.compute_inside_loss,
}
_WINDOW_FIELDS = "kernel_size kernel_h kernel_w stride stride_h stride_w pad pad_h pad_w engine"


def get_layer_type(message: Message) -> str:
    """Return the layer's type, or for a Python layer the import path of its class."""
    if message.type == "Python":
        return f"{message.python_param.module}.{message.python_param.layer}"
    return str(message.type)


def _to_pair(values: list[int], default: int) -> tuple[int, int]:
    if len(values) > 2:
        raise ValueError(f"{len(values)} spatial axes are not implemented")
    return (values[0], values[-1]) if values else (default, default)


def _parse_window(parameters: Message) -> list[tuple[int, int]]:
    """Return (vertical, horizontal) of the kernel size, stride and padding of a convolution or pooling."""
    pairs = []
    for field, prefix, default in (("kernel_size", "kernel", 0), ("stride", "stride", 1), ("pad", "pad", 0)):
        value = getattr(parameters, field)
        if parameters.HasField(f"{prefix}_h") or parameters.HasField(f"{prefix}_w"):
            pair = getattr(parameters, f"{prefix}_h"), getattr(parameters, f"{prefix}_w")
        else:
            pair = _to_pair([value] if isinstance(value, int) else list(value), default)
        if field != "pad" and 0 in pair:
            raise ValueError(f"{field} must be at least 1")
        pairs.append(pair)
    return pairs


def _get_bias_filler(parameters: Message) -> Message | None:
    return parameters.bias_filler if parameters.bias_term else None


def _parse_convolution(parameters: Message, wiring: Wiring) -> Layer:
    check_fields(parameters, f"{_WINDOW_FIELDS} num_output dilation group weight_filler bias_term bias_filler")
    kernel_size, stride, pad = _parse_window(parameters)
    dilation = _to_pair(list(parameters.dilation), 1)
    fillers = parameters.weight_filler, _get_bias_filler(parameters)
    return types.Convolution(
        *wiring, parameters.num_output, kernel_size, stride, pad, dilation, parameters.group, *fillers
    )


def _parse_pooling(parameters: Message, wiring: Wiring) -> Layer:
    check_fields(parameters, f"{_WINDOW_FIELDS} pool global_pooling")
    if parameters.pool == parameters.STOCHASTIC:
        raise ValueError("pool: STOCHASTIC is not implemented")
    method: Literal["MAX", "AVE"] = "MAX" if parameters.pool == parameters.MAX else "AVE"
    if parameters.global_pooling:
        return types.GlobalPooling(*wiring, method)
    return types.Pooling(*wiring, method, *_parse_window(parameters))


def _parse_eltwise(parameters: Message, wiring: Wiring, input_count: int) -> Layer:
    operation = parameters.EltwiseOp.Name(parameters.operation)
    if parameters.coeff and (operation != "SUM" or len(parameters.coeff) != input_count):
        raise ValueError(f"coeff needs operation: SUM and one value for each of the {input_count} bottoms")
    return types.Eltwise(*wiring, operation, tuple(parameters.coeff))


def _parse_slice(parameters: Message, wiring: Wiring, input_shape: Shape) -> Layer:
    check_fields(parameters, "axis slice_point")
    axis = parameters.axis % len(input_shape)
    size, top_count = input_shape[axis], len(wiring[2])
    edges = [0, *parameters.slice_point, size] if parameters.slice_point else range(0, size + 1, size // top_count)
    if edges[-1] != size:
        raise ValueError(f"{top_count} tops do not divide the size {size} of axis {axis}")
    return types.Slice(*wiring, axis, tuple(end - start for start, end in pairwise(edges)))


def _parse_python_layer(message: Message, wiring: Wiring) -> Layer:
    parse_arguments = partial(parse_param_str, message.python_param.param_str)
    match get_layer_type(message):
        case "mscan.layers.theta_bias.ThetaBias":
            return types.ThetaBias(*wiring, tuple(parse_arguments("start")["start"]))
        case "mscan.layers.affine_sampler.AffineSampler":
            return types.AffineSampler(*wiring, **parse_arguments("height", "width"))
        case "mscan.layers.smoothed_softmax_loss.SmoothedSoftmaxLoss":
            return types.SmoothedSoftmaxLoss(*wiring, **parse_arguments("smoothing"))
        case class_path if class_path in _CONSTRAINTS:
            compute_loss = _CONSTRAINTS[class_path]
            arguments = parse_arguments(*constraints.list_parameter_names(compute_loss))
            return types.ThetaLoss(*wiring, partial(compute_loss, **arguments))
        case class_path:
            raise ValueError(f"the Python layer {class_path} is not implemented")


def parse_layer(message: Message, wiring: Wiring, input_shapes: list[Shape]) -> Layer:
    """Return the layer that ``message`` describes. Data layers are handled by tools/nets/graph.py."""
    match message.type:
        case "Convolution":
            return _parse_convolution(message.convolution_param, wiring)
        case "InnerProduct":
            parameters = message.inner_product_param
            check_fields(parameters, "num_output weight_filler bias_term bias_filler")
            fillers = parameters.weight_filler, _get_bias_filler(parameters)
            return types.InnerProduct(*wiring, parameters.num_output, *fillers)
        case "BatchNorm":
            parameters = message.batch_norm_param
            return types.BatchNorm(*wiring, parameters.eps, parameters.moving_average_fraction)
        case "Scale":
            parameters = message.scale_param
            check_fields(parameters, "filler bias_term bias_filler")
            if len(input_shapes) > 1:
                raise ValueError("Scale with two bottoms is not implemented")
            filler = parameters.filler if parameters.HasField("filler") else FillerParameter(value=1)
            return types.Scale(*wiring, filler, _get_bias_filler(parameters))
        case "Pooling":
            return _parse_pooling(message.pooling_param, wiring)
        case "ReLU":
            negative_slope = message.relu_param.negative_slope
            return types.LeakyReLU(*wiring, negative_slope) if negative_slope else types.ReLU(*wiring)
        case "PReLU":
            parameters = message.prelu_param
            filler = parameters.filler if parameters.HasField("filler") else FillerParameter(value=0.25)
            return types.PReLU(*wiring, filler, parameters.channel_shared)
        case "Sigmoid":
            return types.Sigmoid(*wiring)
        case "TanH":
            return types.TanH(*wiring)
        case "Eltwise":
            return _parse_eltwise(message.eltwise_param, wiring, len(input_shapes))
        case "Concat":
            check_fields(message.concat_param, "axis")
            return types.Concat(*wiring, message.concat_param.axis % len(input_shapes[0]))
        case "Slice":
            return _parse_slice(message.slice_param, wiring, input_shapes[0])
        case "Dropout":
            return types.Dropout(*wiring, message.dropout_param.dropout_ratio)
        case "SoftmaxWithLoss":
            if message.loss_param.ListFields():
                raise ValueError("the field loss_param is not implemented")
            check_fields(message.softmax_param, "engine")
            return types.SoftmaxWithLoss(*wiring)
        case "Accuracy":
            if message.accuracy_param.HasField("ignore_label"):
                raise ValueError("the field ignore_label is not implemented")
            check_fields(message.accuracy_param, "")
            return types.Accuracy(*wiring)
        case "Python":
            return _parse_python_layer(message, wiring)
        case _:
            raise ValueError(f"the layer type {message.type!r} is not implemented")
