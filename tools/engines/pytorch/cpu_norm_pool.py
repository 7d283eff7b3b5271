"""``NormPool`` on a CPU, as an autograd function over the kernels of cpu_kernels.py."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from mscan.tools.engines.pytorch import cpu_kernels


def _to_array(maps: Tensor) -> np.ndarray:
    """Convert (N, C, H, W) to the kernels' (N, H, W, C). The result is a view if ``maps`` is channels-last."""
    maps = maps.detach().permute(0, 2, 3, 1).contiguous()
    return (maps.view(torch.uint16) if maps.dtype == torch.bfloat16 else maps).numpy()


def _to_tensor(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(array).view(dtype).permute(0, 3, 1, 2)


def _merge_pixel_axes(pooled: np.ndarray) -> np.ndarray:
    """View (N, H, W, K, 32) as (N, H * W, K, 32)."""
    return pooled.reshape(len(pooled), -1, *pooled.shape[3:])


class CpuNormPool(Function):
    """Returns the pooled maps and the statistics (branch, 2, 32). The backward pass overwrites the branches."""

    @staticmethod
    def forward(ctx: Any, eps: float, *branches: Tensor) -> tuple[Tensor, Tensor]:
        ctx.branches = [_to_array(maps) for maps in branches]
        image_count, height, width, channel_count = ctx.branches[0].shape
        output_shape = image_count, height // 2, width // 2, len(branches), channel_count
        # PyTorch allocates the output, since numpy does not align it for vector instructions.
        output = branches[0].new_empty(output_shape).flatten(3).permute(0, 3, 1, 2)
        ctx.output = _to_array(output).reshape(output_shape)
        sums = np.empty((image_count, 2, len(branches), channel_count), np.float32)
        for branch, maps in enumerate(ctx.branches):
            cpu_kernels.pool_and_sum(maps, ctx.output, branch, sums)
        ctx.value_count = image_count * height * width
        ctx.mean, mean_square = sums.sum(0, np.float64) / ctx.value_count
        variance = np.maximum(mean_square - ctx.mean**2, 0)
        ctx.scale = (variance + eps) ** -0.5
        cpu_kernels.normalise_pooled(_merge_pixel_axes(ctx.output), ctx.mean.astype("f4"), ctx.scale.astype("f4"))
        unbiased_variance = variance * ctx.value_count / (ctx.value_count - 1)
        statistics = torch.from_numpy(np.stack([ctx.mean, unbiased_variance], 1).astype(np.float32))
        ctx.mark_non_differentiable(statistics)
        return _to_tensor(ctx.output.reshape(*output_shape[:3], -1), branches[0].dtype), statistics

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor, _: Tensor) -> tuple[Any, ...]:
        gradient = _to_array(output_gradient).reshape(ctx.output.shape)
        sums = np.empty((len(gradient), 2, *gradient.shape[3:]), np.float32)
        cpu_kernels.sum_gradient(_merge_pixel_axes(ctx.output), _merge_pixel_axes(gradient), sums)
        # BatchNorm's gradient is scale * (g - mean(g) - x * mean(g * x)), where x is the normalised map.
        mean_gradient, mean_product = sums.sum(0, np.float64) / ctx.value_count
        slope = -(ctx.scale**2) * mean_product
        intercept = -ctx.scale * mean_gradient - slope * ctx.mean
        terms = np.array([slope, intercept, ctx.scale], np.float32)
        for branch, maps in enumerate(ctx.branches):
            cpu_kernels.scatter_gradient(maps, ctx.output, gradient, branch, terms)
        branch_gradients = [_to_tensor(maps, output_gradient.dtype) for maps in ctx.branches]
        del ctx.branches, ctx.output
        return (None, *branch_gradients)
