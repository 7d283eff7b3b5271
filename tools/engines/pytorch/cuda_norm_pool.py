"""``NormPool`` on a GPU, as an autograd function over the Triton kernels of cuda_kernels.py."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from mscan.prototxt.recipe import FILTER_COUNT
from mscan.tools.engines.pytorch import cuda_kernels as kernels
from mscan.tools.nets.passes import MAX_KERNEL_BRANCH_COUNT

_BLOCK_SIZE = 32  # pooled pixels in each step of a program
_NORMALISE_BLOCK_SIZE = 128
_MAX_PROGRAM_COUNT = 1024
_CHANNEL_GROUP_COUNT = FILTER_COUNT // 4  # A program of the second reduction stage handles 4 channels.


def _pad_branches(branches: list[Tensor]) -> list[Tensor]:
    """The kernels take a fixed number of pointers, and ignore the surplus."""
    return branches + branches[:1] * (MAX_KERNEL_BRANCH_COUNT - len(branches))


def _plan_reduction(pixel_count: int) -> tuple[int, int]:
    """Return the number of programs for each branch, and the number of blocks that each one processes."""
    step_count = math.ceil(pixel_count / (_BLOCK_SIZE * _MAX_PROGRAM_COUNT))
    return math.ceil(pixel_count / (_BLOCK_SIZE * step_count)), step_count


class CudaNormPool(Function):
    """Returns the pooled maps and the statistics (branch, 2, 32). The backward pass overwrites the branches."""

    @staticmethod
    def forward(ctx: Any, eps: float, is_packed: bool, *branches: Tensor) -> tuple[Tensor, Tensor]:
        maps = [branch.detach().contiguous(memory_format=torch.channels_last) for branch in branches]
        image_count, _, height, width = maps[0].shape
        if not is_packed:
            height, width = height // 2, width // 2
        branch_count = len(maps)
        pixel_count = image_count * height * width
        program_count, step_count = _plan_reduction(pixel_count)
        output = maps[0].new_empty(image_count, height, width, FILTER_COUNT * branch_count)
        partial_sums = output.new_empty(branch_count, program_count, 2, FILTER_COUNT, dtype=torch.float32)
        statistics = partial_sums.new_empty(branch_count, 2, FILTER_COUNT)
        moments = torch.empty_like(statistics)  # the mean and the reciprocal standard deviation
        geometry = pixel_count, width, branch_count, is_packed, _BLOCK_SIZE
        kernels.pool_and_sum[program_count, branch_count](
            *_pad_branches(maps), output, partial_sums, *geometry, step_count
        )
        kernels.compute_statistics[branch_count, _CHANNEL_GROUP_COUNT](
            partial_sums, statistics, moments, 4.0 * pixel_count, eps, program_count, _MAX_PROGRAM_COUNT
        )
        kernels.normalise_pooled[math.ceil(pixel_count / _NORMALISE_BLOCK_SIZE), branch_count](
            output, moments, pixel_count, branch_count, _NORMALISE_BLOCK_SIZE
        )
        ctx.maps, ctx.output, ctx.moments, ctx.geometry = maps, output, moments, geometry
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return output.detach().permute(0, 3, 1, 2), statistics

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor, _: Tensor | None) -> tuple[Any, ...]:
        maps, output, moments = ctx.maps, ctx.output, ctx.moments
        gradient = output_gradient.contiguous(memory_format=torch.channels_last)
        branch_count = len(maps)
        pixel_count = output.shape[:3].numel()
        program_count, step_count = _plan_reduction(pixel_count)
        partial_sums = moments.new_empty(branch_count, program_count, 2, FILTER_COUNT)
        terms = torch.empty_like(moments)
        kernels.sum_gradient[program_count, branch_count](
            output, gradient, partial_sums, pixel_count, branch_count, _BLOCK_SIZE, step_count
        )
        kernels.compute_gradient_terms[branch_count, _CHANNEL_GROUP_COUNT](
            partial_sums, moments, terms, 4.0 * pixel_count, program_count, _MAX_PROGRAM_COUNT
        )
        kernels.scatter_gradient[math.ceil(pixel_count / _BLOCK_SIZE), branch_count](
            *_pad_branches(maps), output, gradient, moments, terms, *ctx.geometry
        )
        return (None, None, *maps)
