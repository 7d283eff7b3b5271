"""One frozen class for each layer type that the PyTorch engine and the ONNX writer know, with shapes and blobs."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from mscan.prototxt.schema import FillerParameter, Message

type Shape = tuple[int, ...]
type BlobSpec = tuple[Shape, Message | tuple[float, ...]]  # a shape, and a FillerParameter or the initial values


@dataclass(frozen=True, eq=False)
class Layer:
    """``inputs`` and ``outputs`` name values. Each value is produced once: an in-place layer produces a new one."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def infer_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        """Return the shape of each output."""
        return input_shapes[:1]

    def describe_blobs(self, input_shapes: list[Shape]) -> list[BlobSpec]:
        """Return the layer's parameters, in Caffe's order."""
        return []


@dataclass(frozen=True, eq=False)
class Convolution(Layer):
    filter_count: int
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    pad: tuple[int, int]
    dilation: tuple[int, int]
    group: int
    weight_filler: Message
    bias_filler: Message | None  # None: no bias

    def infer_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        batch_size, channel_count, *input_size = input_shapes[0]
        if channel_count % self.group or self.filter_count % self.group:
            raise ValueError(f"group {self.group} must divide num_output and the {channel_count} input channels")
        output_size = []
        for axis, size in enumerate(input_size):
            extent = self.dilation[axis] * (self.kernel_size[axis] - 1) + 1
            output_size.append((size + 2 * self.pad[axis] - extent) // self.stride[axis] + 1)
        return [(batch_size, self.filter_count, *output_size)]

    def describe_blobs(self, input_shapes: list[Shape]) -> list[BlobSpec]:
        weight_shape = (self.filter_count, input_shapes[0][1] // self.group, *self.kernel_size)
        return _describe_weight_and_bias(weight_shape, self.weight_filler, self.bias_filler)


@dataclass(frozen=True, eq=False)
class InnerProduct(Layer):
    size: int
    weight_filler: Message
    bias_filler: Message | None

    def infer_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        return [(input_shapes[0][0], self.size)]

    def describe_blobs(self, input_shapes: list[Shape]) -> list[BlobSpec]:
        weight_shape = (self.size, math.prod(input_shapes[0][1:]))
        return _describe_weight_and_bias(weight_shape, self.weight_filler, self.bias_filler)


@dataclass(frozen=True, eq=False)
class Scale(Layer):
    """A learned factor, and optionally a bias, for each channel."""

    weight_filler: Message
    bias_filler: Message | None

    def describe_blobs(self, input_shapes: list[Shape]) -> list[BlobSpec]:
        return _describe_weight_and_bias(input_shapes[0][1:2], self.weight_filler, self.bias_filler)


def _describe_weight_and_bias(shape: Shape, weight_filler: Message, bias_filler: Message | None) -> list[BlobSpec]:
    if bias_filler is None:
        return [(shape, weight_filler)]
    return [(shape, weight_filler), (shape[:1], bias_filler)]


@dataclass(frozen=True, eq=False)
class BatchNorm(Layer):
    """Its blobs are not learned: they are decaying sums of means, of variances and of ones."""

    eps: float
    moving_average_fraction: float

    def describe_blobs(self, input_shapes: list[Shape]) -> list[BlobSpec]:
        channel_shape = input_shapes[0][1:2]
        zero_filler = FillerParameter()
        return [(channel_shape, zero_filler), (channel_shape, zero_filler), ((1,), zero_filler)]


@dataclass(frozen=True, eq=False)
class Pooling(Layer):
    """As in Caffe, the output size is rounded up, and a tie goes to the first maximum."""

    method: Literal["MAX", "AVE"]
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    pad: tuple[int, int]

    @property
    def is_halving_maximum(self) -> bool:
        return (self.method, self.kernel_size, self.stride, self.pad) == ("MAX", (2, 2), (2, 2), (0, 0))

    def infer_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        output_size = []
        for size, kernel_size, stride, pad in zip(
            input_shapes[0][2:], self.kernel_size, self.stride, self.pad, strict=True
        ):
            if 2 * pad > kernel_size:
                raise ValueError(f"pad {pad} above half of kernel_size {kernel_size} is not implemented")
            window_count = math.ceil((size + 2 * pad - kernel_size) / stride) + 1
            if (window_count - 1) * stride >= size + pad:
                if not any(self.pad):
                    raise ValueError(f"stride {stride} puts the last window outside the input of size {size}")
                window_count -= 1
            output_size.append(window_count)
        return [(*input_shapes[0][:2], *output_size)]


@dataclass(frozen=True, eq=False)
class GlobalPooling(Layer):
    method: Literal["MAX", "AVE"]

    def infer_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        return [(*input_shapes[0][:2], 1, 1)]


@dataclass(frozen=True, eq=False)
class ReLU(Layer):
    pass


@dataclass(frozen=True, eq=False)
class LeakyReLU(Layer):
    """Caffe's ReLU with a nonzero ``negative_slope``."""

    negative_slope: float


@dataclass(frozen=True, eq=False)
class PReLU(Layer):
    filler: Message
    is_channel_shared: bool

    def describe_blobs(self, input_shapes: list[Shape]) -> list[BlobSpec]:
        return [(() if self.is_channel_shared else input_shapes[0][1:2], self.filler)]


@dataclass(frozen=True, eq=False)
class Sigmoid(Layer):
    pass


@dataclass(frozen=True, eq=False)
class TanH(Layer):
    pass


@dataclass(frozen=True, eq=False)
class Eltwise(Layer):
    operation: Literal["PROD", "SUM", "MAX"]
    coefficients: tuple[float, ...]  # one for each input of a SUM, or empty

    def infer_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        if len(set(input_shapes)) > 1:
            raise ValueError(f"expected bottoms of one shape, found {input_shapes}")
        return input_shapes[:1]


@dataclass(frozen=True, eq=False)
class Concat(Layer):
    axis: int

    def infer_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        size = sum(shape[self.axis] for shape in input_shapes)
        output_shapes = {_replace_size(shape, self.axis, size) for shape in input_shapes}
        if len(output_shapes) > 1:
            raise ValueError(f"expected bottoms that differ only in axis {self.axis}, found {input_shapes}")
        return list(output_shapes)


@dataclass(frozen=True, eq=False)
class Slice(Layer):
    axis: int
    sizes: tuple[int, ...]

    def infer_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        return [_replace_size(input_shapes[0], self.axis, size) for size in self.sizes]


def _replace_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclass(frozen=True, eq=False)
class Dropout(Layer):
    ratio: float


@dataclass(frozen=True, eq=False)
class ThetaBias(Layer):
    start: tuple[float, ...]

    def describe_blobs(self, input_shapes: list[Shape]) -> list[BlobSpec]:
        return [((4,), self.start)]


@dataclass(frozen=True, eq=False)
class AffineSampler(Layer):
    height: int
    width: int

    def infer_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        return [(*input_shapes[0][:2], self.height, self.width)]


@dataclass(frozen=True, eq=False)
class ScalarLayer(Layer):
    """A loss or a metric: an output of the net that the solver logs."""

    default_loss_weight: ClassVar[float] = 0

    def infer_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        return [()]


@dataclass(frozen=True, eq=False)
class SoftmaxWithLoss(ScalarLayer):
    default_loss_weight: ClassVar[float] = 1


@dataclass(frozen=True, eq=False)
class SmoothedSoftmaxLoss(ScalarLayer):
    smoothing: float


@dataclass(frozen=True, eq=False)
class Accuracy(ScalarLayer):
    pass


@dataclass(frozen=True, eq=False)
class ThetaLoss(ScalarLayer):
    """One of Eq. 2-4. ``compute_loss`` is a function of layers/constraints.py with its parameters bound."""

    compute_loss: Any
