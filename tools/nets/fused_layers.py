"""The layers that tools/nets/passes.py substitutes for groups of Caffe's."""

from dataclasses import dataclass

from mscan.tools.nets.layer_types import BatchNorm, Convolution, Layer, Scale, Shape


@dataclass(frozen=True, eq=False)
class FusedConvolution(Layer):
    convolution: Convolution

    def infer_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        return self.convolution.infer_shapes(input_shapes)


@dataclass(frozen=True, eq=False)
class FoldedConvolution(FusedConvolution):
    """A convolution whose weights include the test-time effect of ``norm``."""

    norm: BatchNorm


@dataclass(frozen=True, eq=False)
class BiasFreeConvolution(FusedConvolution):
    """A convolution that omits its bias, since the BatchNorm ``norm_name`` subtracts the batch mean."""

    norm_name: str


@dataclass(frozen=True, eq=False)
class PackedConvolution(BiasFreeConvolution):
    """Its output (N, 4C, H/2, W/2) holds the four elements of each 2 x 2 window as consecutive channel groups."""

    def infer_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        batch_size, channel_count, height, width = self.convolution.infer_shapes(input_shapes)[0]
        return [(batch_size, 4 * channel_count, height // 2, width // 2)]


@dataclass(frozen=True, eq=False)
class ScaledBatchNorm(Layer):
    """BatchNorm on batch statistics, followed by Scale."""

    norm: BatchNorm
    scale: Scale


@dataclass(frozen=True, eq=False)
class RectifiedPooling(Layer):
    """2 x 2 max pooling of a map with even height and width, followed by ReLU. It has no gradient."""

    def infer_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        batch_size, channel_count, height, width = input_shapes[0]
        return [(batch_size, channel_count, height // 2, width // 2)]


@dataclass(frozen=True, eq=False)
class NormPool(Layer):
    """For each input, BatchNorm on batch statistics and 2 x 2 max pooling; then concatenation and optionally ReLU."""

    norms: tuple[BatchNorm, ...]
    has_relu: bool = False
    uses_kernel: bool = False  # whether the numba or Triton kernels run it; they overwrite the inputs
    is_packed: bool = False  # whether the input comes from a PackedConvolution

    def infer_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        batch_size, channel_count, height, width = input_shapes[0]
        if self.is_packed:
            return [(batch_size, channel_count // 4, height, width)]
        return [(batch_size, sum(shape[1] for shape in input_shapes), (height + 1) // 2, (width + 1) // 2)]
