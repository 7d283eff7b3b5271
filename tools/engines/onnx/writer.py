"""Converts a deploy net's graph to an ONNX model that takes images of any size."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from mscan.data_prep.errors import MscanError
from mscan.tools.engines.onnx.builder import OnnxBuilder
from mscan.tools.engines.onnx.preprocessing import add_preprocessing
from mscan.tools.nets import layer_types as types
from mscan.tools.nets.caffe_files import Weights
from mscan.tools.nets.folding import compute_stored_statistics
from mscan.tools.nets.graph import Graph
from mscan.tools.nets.layer_types import Shape
from mscan.tools.nets.passes import POOLING_PASSES, apply_passes, infer_all_shapes

INPUT_NAME = "images"
_OPSET_VERSION, _IR_VERSION = 17, 8


def _add_bilinear_weights(builder: OnnxBuilder, theta: str, column: int, output_size: int, input_size: int) -> str:
    """Add ``AxisSampler.compute_weights`` for the scale in ``column`` of theta, with shape (B, 1, M, N)."""
    add = builder.add_operator
    one = np.float32(1)
    scale = add("Gather", theta, np.full((1, 1, 1), column), axis=1)
    shift = add("Gather", theta, np.full((1, 1, 1), column + 1), axis=1)
    grid = np.arange(output_size, dtype=np.float32)[:, None] * np.float32(2 / output_size) - 1
    coordinates = add("Add", add("Mul", scale, grid), shift)
    positions = add("Mul", add("Add", coordinates, one), np.float32(input_size / 2))
    distances = add("Abs", add("Sub", positions, np.arange(input_size, dtype=np.float32)))
    return add("Relu", add("Sub", one, distances))


def _add_sampler(builder: OnnxBuilder, layer: types.AffineSampler, input_shape: Shape) -> None:
    add = builder.add_operator
    images, theta = layer.inputs
    y_weights = _add_bilinear_weights(builder, theta, 2, layer.height, input_shape[2])
    x_weights = _add_bilinear_weights(builder, theta, 0, layer.width, input_shape[3])
    rows = add("MatMul", y_weights, images)
    add("MatMul", rows, add("Transpose", x_weights, perm=[0, 1, 3, 2]), output=layer.outputs[0])


def _add_pooling(builder: OnnxBuilder, layer: types.Pooling, input_shape: Shape) -> None:
    """Runtimes disagree on ceil_mode with padding, so Caffe's rounding up is written as extra padding at the end."""
    x = layer.inputs[0]
    output_size = layer.infer_shapes([input_shape])[0][2:]
    overhang = []
    for axis, size in enumerate(input_shape[2:]):
        end = (output_size[axis] - 1) * layer.stride[axis] + layer.kernel_size[axis]
        overhang.append(max(0, end - size - 2 * layer.pad[axis]))
    attributes: dict[str, Any] = {"kernel_shape": layer.kernel_size, "strides": layer.stride}
    if layer.method == "MAX":
        pads = [*layer.pad, *np.add(layer.pad, overhang).tolist()]
        builder.add_operator("MaxPool", x, output=layer.outputs[0], pads=pads, **attributes)
        return
    # Caffe's average counts the declared padding but not the overhang.
    padded = builder.add_operator("Pad", x, np.array([0, 0, *layer.pad] * 2))
    builder.add_operator("AveragePool", padded, output=layer.outputs[0], pads=[0, 0, *overhang], **attributes)


def _add_eltwise(builder: OnnxBuilder, layer: types.Eltwise) -> None:
    add = builder.add_operator
    terms = list(layer.inputs)
    for index, coefficient in enumerate(layer.coefficients):
        terms[index] = add("Mul", terms[index], np.float32(coefficient))
    operator = {"SUM": "Add", "PROD": "Mul", "MAX": "Max"}[layer.operation]
    add("Identity", reduce(partial(add, operator), terms), output=layer.outputs[0])


def _align_with_channels(blob: np.ndarray, input_shape: Shape) -> np.ndarray:
    return blob.reshape(-1, *[1] * (len(input_shape) - 2))


def add_layer(builder: OnnxBuilder, layer: types.Layer, blobs: list[np.ndarray], input_shape: Shape) -> None:
    """Append the operators that compute ``layer`` at test time. ``input_shape`` is that of its first input."""
    add = builder.add_operator
    x, output = layer.inputs[0], layer.outputs[0]
    match layer:
        case types.Convolution():
            geometry = {"pads": layer.pad * 2, "strides": layer.stride, "dilations": layer.dilation}
            add("Conv", x, *blobs, output=output, group=layer.group, **geometry)
        case types.BatchNorm():
            mean, variance = compute_stored_statistics(blobs)
            scale, bias = np.ones_like(mean), np.zeros_like(mean)
            add("BatchNormalization", x, scale, bias, mean, variance, output=output, epsilon=layer.eps)
        case types.Scale():
            weight, *biases = (_align_with_channels(blob, input_shape) for blob in blobs)
            add("Add" if biases else "Identity", add("Mul", x, weight), *biases, output=output)
        case types.Pooling():
            _add_pooling(builder, layer, input_shape)
        case types.GlobalPooling():
            add("GlobalMaxPool" if layer.method == "MAX" else "GlobalAveragePool", x, output=output)
        case types.ReLU():
            add("Relu", x, output=output)
        case types.Dropout():
            add("Identity", x, output=output)
        case types.LeakyReLU():
            add("LeakyRelu", x, output=output, alpha=layer.negative_slope)
        case types.PReLU():
            add("PRelu", x, _align_with_channels(blobs[0], input_shape), output=output)
        case types.Sigmoid():
            add("Sigmoid", x, output=output)
        case types.TanH():
            add("Tanh", x, output=output)
        case types.Eltwise():
            _add_eltwise(builder, layer)
        case types.Concat():
            add("Concat", *layer.inputs, output=output, axis=layer.axis)
        case types.Slice():
            for name, end, size in zip(layer.outputs, np.cumsum(layer.sizes), layer.sizes, strict=True):
                add("Slice", x, np.array([end - size]), np.array([end]), np.array([layer.axis]), output=name)
        case types.InnerProduct():
            add("Gemm", add("Flatten", x), *blobs, output=output, transB=1)
        case types.ThetaBias():
            add("Add", x, blobs[0], output=output)
        case types.AffineSampler():
            _add_sampler(builder, layer, input_shape)
        case _:
            raise MscanError(f"layer {layer.name!r}: {type(layer).__name__} cannot be exported to ONNX")


def build_onnx_model(graph: Graph, weights: Weights, output_names: Sequence[str]) -> ModelProto:
    """Return a model from ``images``, uint8 RGB (batch, height, width, 3), to the blobs ``output_names``."""
    builder = OnnxBuilder()
    add_preprocessing(builder, INPUT_NAME, graph.input_shape[1:], graph.inputs[0])
    layers = apply_passes(graph, POOLING_PASSES, output_names)
    shapes = infer_all_shapes(layers, graph.shapes)
    for layer in layers:
        add_layer(builder, layer, weights.get(layer.name, []), shapes[layer.inputs[0]])
    outputs = []
    for name in output_names:
        builder.add_operator("Flatten", graph.values[name], output=name)
        shape: list[str | int] = ["batch", math.prod(graph.get_shape(name)[1:])]
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    images = helper.make_tensor_value_info(INPUT_NAME, TensorProto.UINT8, ["batch", "height", "width", 3])
    onnx_graph = helper.make_graph(builder.nodes, graph.name, [images], outputs, builder.constants)
    opset = helper.make_opsetid("", _OPSET_VERSION)
    return helper.make_model(onnx_graph, opset_imports=[opset], ir_version=_IR_VERSION, producer_name="mscan")
