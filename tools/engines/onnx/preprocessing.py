"""Section 4.2, "Data Preprocessing", as ONNX operators.

ONNX's own Resize rounds differently from OpenCV's 8-bit bilinear resize, so its fixed-point steps are spelled out.
"""

import numpy as np
from onnx import TensorProto

from mscan.layers.preprocessing import MEAN
from mscan.prototxt.recipe import PIXEL_SCALE
from mscan.tools.engines.onnx.builder import OnnxBuilder

_FIXED_POINT_ONE = 2048  # OpenCV's bilinear weights have 11 fractional bits.


def _add_weighted_neighbours(builder: OnnxBuilder, images: str, axis: int, output_size: int) -> list[str]:
    """Return the lower and the upper neighbour of each output pixel along ``axis``, times their int32 weights."""
    add = builder.add_operator
    one = np.float32(1)
    input_size = add("Cast", add("Shape", images, start=axis, end=axis + 1), to=TensorProto.DOUBLE)
    scale = add("Div", np.float64(1), add("Div", np.float64(output_size), input_size))
    centers = add("Mul", np.arange(output_size) + 0.5, scale)
    positions = add("Cast", add("Sub", centers, np.float64(0.5)), to=TensorProto.FLOAT)
    lower_indices = add("Floor", positions)
    fractions = add("Sub", positions, lower_indices)
    last_index = add("Sub", add("Cast", input_size, to=TensorProto.FLOAT), one)
    weight_shape = np.array([-1] + [1] * (3 - axis))
    terms = []
    for indices, weights in ((lower_indices, add("Sub", one, fractions)), (add("Add", lower_indices, one), fractions)):
        clipped_indices = add("Min", add("Max", indices, np.float32(0)), last_index)
        pixels = add("Gather", images, add("Cast", clipped_indices, to=TensorProto.INT64), axis=axis)
        rounded_weights = add("Round", add("Mul", weights, np.float32(_FIXED_POINT_ONE)))
        integer_weights = add("Reshape", add("Cast", rounded_weights, to=TensorProto.INT32), weight_shape)
        terms.append(add("Mul", add("Cast", pixels, to=TensorProto.INT32), integer_weights))
    return terms


def add_preprocessing(builder: OnnxBuilder, images: str, size: tuple[int, ...], output: str) -> None:
    """Convert ``images``, uint8 RGB (N, any, any, 3), to the net's input ``output``, float32 BGR (N, 3, *size)."""
    add = builder.add_operator
    height, width = size
    bgr = add("Gather", add("Transpose", images, perm=[0, 3, 1, 2]), np.array([2, 1, 0]), axis=1)
    rows = add("Div", add("Add", *_add_weighted_neighbours(builder, bgr, 3, width)), np.int32(2**4))
    terms = [add("Div", term, np.int32(2**16)) for term in _add_weighted_neighbours(builder, rows, 2, height)]
    rounded = add("Div", add("Add", add("Add", *terms), np.int32(2)), np.int32(4))
    centered = add("Sub", add("Cast", rounded, to=TensorProto.FLOAT), MEAN)
    add("Mul", centered, np.float32(PIXEL_SCALE), output=output)
