"""Computes each layer type with PyTorch."""

from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional

from mscan.data_prep.errors import MscanError
from mscan.layers.smoothing import compute_smoothed_loss
from mscan.tools.engines.pytorch import functions
from mscan.tools.engines.pytorch.packed_convolution import convolve_packed
from mscan.tools.nets import fused_layers as fused
from mscan.tools.nets import layer_types as types
from mscan.tools.nets.folding import compute_folded_blobs, compute_stored_statistics

type Blobs = dict[str, list[Tensor]]  # by layer name


class Operations:
    """Convolutions and their maps use ``dtype``. Everything else, theta included, has at least 32 bits."""

    def __init__(self, layers: list[types.Layer], blobs: Blobs, dtype: torch.dtype, training: bool) -> None:
        self._blobs = dict(blobs)
        self._dtype = dtype
        self._full_dtype = torch.promote_types(dtype, torch.float32)
        self._training = training
        self.statistics: dict[str, Tensor] = {}  # each BatchNorm's last batch mean and variance, shape (2, C)
        for layer in layers:
            if isinstance(layer, fused.FoldedConvolution):
                weight, bias = compute_folded_blobs(layer, blobs)
                self._blobs[layer.name] = [self._to_maps(weight), bias.to(dtype)]

    def run_layer(self, layer: types.Layer, inputs: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
        """Return the output of ``layer``, or a tuple if it can have several."""
        x = inputs[0]
        blobs = self._blobs.get(layer.name, [])
        match layer:
            case types.Convolution():
                return self._convolve(layer, x, *blobs)
            case fused.FoldedConvolution():
                return self._convolve(layer.convolution, x, *blobs)
            case fused.PackedConvolution():
                return convolve_packed(x, self._to_maps(blobs[0]))
            case fused.BiasFreeConvolution():
                return self._convolve(layer.convolution, x, blobs[0])
            case types.BatchNorm() if self._training:
                return self._normalise_batch(layer, x)
            case types.BatchNorm():
                return functional.batch_norm(x, *compute_stored_statistics(blobs), eps=layer.eps)
            case fused.ScaledBatchNorm():
                return self._normalise_batch(layer.norm, x, *self._blobs[layer.scale.name])
            case fused.NormPool():
                return self._run_norm_pool(layer, inputs)
            case types.Scale():
                weight, *bias = (blob.to(x.dtype).view(-1, *[1] * (x.ndim - 2)) for blob in blobs)
                return torch.addcmul(bias[0], x, weight) if bias else x * weight
            case types.Pooling(method="MAX"):
                return functional.max_pool2d(x, layer.kernel_size, layer.stride, layer.pad, ceil_mode=True)
            case types.Pooling():
                return functional.avg_pool2d(x, layer.kernel_size, layer.stride, layer.pad, ceil_mode=True)
            case types.GlobalPooling(method="MAX"):
                return functional.adaptive_max_pool2d(x, 1)
            case types.GlobalPooling():
                return functional.adaptive_avg_pool2d(x, 1)
            case fused.RectifiedPooling():
                return functions.apply_rectified_max_pool(x)
            case types.ReLU():
                return x.relu()
            case types.LeakyReLU():
                return functional.leaky_relu(x, layer.negative_slope)
            case types.PReLU():
                return functional.prelu(x, blobs[0].to(x.dtype).view(-1))
            case types.Sigmoid():
                return x.sigmoid()
            case types.TanH():
                return x.tanh()
            case types.Eltwise():
                return _combine_elementwise(layer, inputs)
            case types.Concat():
                return torch.cat(inputs, layer.axis)
            case types.Slice():
                return tuple(torch.split(x, list(layer.sizes), layer.axis))
            case types.InnerProduct():
                return functional.linear(x.flatten(1).to(self._full_dtype), *blobs)
            case types.Dropout():
                return functional.dropout(x, layer.ratio, self._training)
            case types.ThetaBias():
                return x + blobs[0]
            case types.AffineSampler():
                size = layer.height, layer.width
                return functions.SampleCrop.apply(x.to(self._full_dtype), inputs[1], size, self._dtype)
            case types.SoftmaxWithLoss():
                return functional.cross_entropy(x.flatten(1).to(self._full_dtype), inputs[1])
            case types.SmoothedSoftmaxLoss():
                compute_loss = partial(
                    compute_smoothed_loss, labels=inputs[1], smoothing=layer.smoothing, library=torch
                )
                return functions.ApplyLoss.apply(x, compute_loss)
            case types.ThetaLoss():
                return functions.ApplyLoss.apply(x, layer.compute_loss)
            case types.Accuracy():
                return (x.flatten(1).argmax(1) == inputs[1]).to(self._full_dtype).mean()
            case _:
                raise MscanError(f"layer {layer.name!r}: the PyTorch engine does not implement {type(layer).__name__}")

    def _to_maps(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype, memory_format=torch.channels_last).contiguous(memory_format=torch.channels_last)

    def _convolve(self, layer: types.Convolution, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x, weight = self._to_maps(x), self._to_maps(weight)
        if bias is not None:
            bias = bias.to(self._dtype)
        elif x.requires_grad and x.device.type == "cpu" and _is_thin(layer, x):
            return functions.ThinConvolution.apply(x, weight)
        return functional.conv2d(x, weight, bias, layer.stride, layer.pad, layer.dilation, layer.group)

    def _normalise_batch(self, layer: types.BatchNorm, x: Tensor, *scale_blobs: Tensor) -> Tensor:
        output, self.statistics[layer.name] = functions.apply_batch_norm(x, layer.eps, *scale_blobs)
        return output

    def _run_norm_pool(self, layer: fused.NormPool, branches: list[Tensor]) -> Tensor:
        if not layer.uses_kernel:
            normalised = map(self._normalise_batch, layer.norms, branches)
            output = torch.cat([functions.apply_halving_max_pool(maps) for maps in normalised], 1)
            return output.relu() if layer.has_relu else output
        # numba and Triton are slow to import, so each is loaded only on the device that uses it.
        if branches[0].is_cuda:
            from mscan.tools.engines.pytorch.cuda_norm_pool import CudaNormPool

            output, statistics = CudaNormPool.apply(layer.norms[0].eps, layer.is_packed, *branches)
        else:
            from mscan.tools.engines.pytorch.cpu_norm_pool import CpuNormPool

            output, statistics = CpuNormPool.apply(layer.norms[0].eps, *branches)
        self.statistics.update(zip((norm.name for norm in layer.norms), statistics, strict=True))
        return output


def _combine_elementwise(layer: types.Eltwise, inputs: list[Tensor]) -> Tensor:
    if layer.coefficients:
        inputs = [coefficient * x for coefficient, x in zip(layer.coefficients, inputs, strict=True)]
    if layer.operation != "MAX":
        return reduce(torch.add if layer.operation == "SUM" else torch.mul, inputs)
    # As in Caffe, a tie goes to the second bottom among the first two, and otherwise to the earlier one.
    output = torch.where(inputs[0] > inputs[1], inputs[0], inputs[1])
    for x in inputs[2:]:
        output = torch.where(x > output, x, output)
    return output


def _is_thin(layer: types.Convolution, x: Tensor) -> bool:
    """Whether ``ThinConvolution`` applies."""
    pad = layer.pad[0]
    geometry = layer.kernel_size, layer.pad, layer.stride, layer.dilation, layer.group
    preserves_size = geometry == ((2 * pad + 1, 2 * pad + 1), (pad, pad), (1, 1), (1, 1), 1)
    return preserves_size and x.shape[1] <= 4 and x.shape[3] % functions.ThinConvolution.PIXEL_GROUP_SIZE == 0
