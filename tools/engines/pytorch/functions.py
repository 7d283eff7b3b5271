"""The operations that take more than one call to PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from mscan.layers.sampling import Crop


def apply_halving_max_pool(maps: Tensor) -> Tensor:
    """2 x 2 max pooling. As in Caffe, the output size is rounded up and a tie goes to the first element."""
    return functional.max_pool2d(maps, 2, ceil_mode=True)


def apply_rectified_max_pool(maps: Tensor) -> Tensor:
    """2 x 2 max pooling and ReLU of a map of even size, without a gradient.

    As integers, positive floats keep their order and negative ones stay negative; a CPU compares those faster.
    """
    if maps.device.type != "cpu":
        return apply_halving_max_pool(maps).relu_()
    bits = maps.view(torch.int16 if maps.dtype == torch.bfloat16 else torch.int32)
    rows = torch.maximum(bits[:, :, ::2], bits[:, :, 1::2])
    return torch.maximum(rows[:, :, :, ::2], rows[:, :, :, 1::2]).relu_().view(maps.dtype)


def apply_batch_norm(maps: Tensor, eps: float, *scale_blobs: Tensor) -> tuple[Tensor, Tensor]:
    """Normalise ``maps`` (N, C, ...) by batch statistics, and apply a Scale layer's blobs if given.

    Returns:
        The output, and what Caffe adds to its stored sums: the mean and the unbiased variance, shape (2, C).
    """
    dtype = torch.promote_types(maps.dtype, torch.float32)
    statistics = maps.new_zeros(2, maps.shape[1], dtype=dtype)
    weight, bias = (*scale_blobs, None, None)[:2]
    output = functional.batch_norm(maps, statistics[0], statistics[1], weight, bias, True, 1.0, eps)
    return output, statistics


class SampleCrop(Function):
    """Eq. 1, by the code of the Caffe layer. Only the output is rounded to ``dtype``."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, theta: Tensor, size: tuple[int, int], dtype: torch.dtype) -> Tensor:
        ctx.crop = Crop(images, theta, size, torch)
        return ctx.crop.pixels.to(dtype, memory_format=torch.channels_last, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        gradient = torch.empty_like(ctx.crop.pixels).copy_(gradient)
        columns, image_gradient = ctx.crop.compute_gradients(gradient, include_images=ctx.needs_input_grad[0])
        return image_gradient, torch.stack(columns, 1), None, None


class ApplyLoss(Function):
    """A loss of layers/, which computes its own gradient, as a tensor or as a list of columns."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, compute_loss: Callable[[Tensor], tuple[Tensor, Any]]) -> Tensor:
        loss, gradient = compute_loss(values)
        ctx.gradient = torch.stack(gradient, 1) if isinstance(gradient, list) else gradient
        return loss

    @staticmethod
    def backward(ctx: Any, loss_weight: Tensor) -> tuple[Any, ...]:
        return loss_weight * ctx.gradient, None


class ThinConvolution(Function):
    """A size-preserving square convolution of an image with few channels, with a faster image gradient on a CPU.

    That gradient fills 3 of a vector register's lanes. Computing ``PIXEL_GROUP_SIZE`` adjacent pixels as the
    channels of one strided convolution fills 12, and produces the channels-last layout without a copy.
    """

    PIXEL_GROUP_SIZE = 4

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(images, weight)
        return functional.conv2d(images, weight, padding=weight.shape[2] // 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        images, weight = ctx.saved_tensors
        group_size = ThinConvolution.PIXEL_GROUP_SIZE
        pad = weight.shape[2] // 2
        flipped = weight.flip(2, 3).transpose(0, 1)
        shifted = [functional.pad(flipped, (shift, group_size - 1 - shift)) for shift in range(group_size)]
        group_weight = torch.cat(shifted).contiguous(memory_format=torch.channels_last)
        groups = functional.conv2d(gradient, group_weight, stride=(1, group_size), padding=pad)
        image_gradient = groups.permute(0, 2, 3, 1).reshape(len(images), *images.shape[2:], -1)
        weight_gradient = conv2d_weight(images, weight.shape, gradient, padding=pad)
        return image_gradient.permute(0, 3, 1, 2), weight_gradient
