"""Triton kernels for ``NormPool``: BatchNorm, 2 x 2 max pooling, concatenation and ReLU as one operation.

Each branch is channels-last with 32 channels. It is (N, 32, H, W) or, if packed, (N, 128, H/2, W/2) with the four
elements of a pooling window in consecutive channel groups. Reductions have two stages and no atomics, so results are
deterministic.
"""

import triton
import triton.language as tl


@triton.jit
def _select_pointer(
    branch: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor
) -> tl.tensor:
    pointer = first
    if branch == 1:
        pointer = second
    if branch == 2:
        pointer = third
    if branch == 3:
        pointer = fourth
    return pointer


@triton.jit
def _compute_window_offsets(pixels: tl.tensor, width: tl.tensor, PACKED: tl.constexpr) -> tl.tensor:
    """Return the offsets of the top left element of each pooling window. ``width`` is the pooled width."""
    offsets = pixels * 128 if PACKED else (pixels // width) * (width * 128) + (pixels % width) * 64
    return offsets[:, None] + tl.arange(0, 32)[None, :]


@triton.jit(do_not_specialize=["width"])
def pool_and_sum(
    maps0: tl.tensor,
    maps1: tl.tensor,
    maps2: tl.tensor,
    maps3: tl.tensor,
    output: tl.tensor,
    partial_sums: tl.tensor,
    pixel_count: tl.tensor,
    width: tl.tensor,
    BRANCH_COUNT: tl.constexpr,
    PACKED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STEP_COUNT: tl.constexpr,
) -> None:
    program, branch, channels = tl.program_id(0), tl.program_id(1), tl.arange(0, 32)
    maps = _select_pointer(branch, maps0, maps1, maps2, maps3)
    row_stride = 64 if PACKED else width * 64
    total, square_total = tl.zeros((BLOCK_SIZE, 32), tl.float32), tl.zeros((BLOCK_SIZE, 32), tl.float32)
    for step in range(STEP_COUNT):
        pixels = (program * STEP_COUNT + step) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        mask = (pixels < pixel_count)[:, None]
        window = maps + _compute_window_offsets(pixels, width, PACKED)
        p = tl.load(window, mask, 0).to(tl.float32)
        q = tl.load(window + 32, mask, 0).to(tl.float32)
        r = tl.load(window + row_stride, mask, 0).to(tl.float32)
        s = tl.load(window + row_stride + 32, mask, 0).to(tl.float32)
        pooled = tl.maximum(tl.maximum(p, q), tl.maximum(r, s))
        tl.store(output + (pixels[:, None] * BRANCH_COUNT + branch) * 32 + channels[None, :], pooled, mask)
        total += (p + q) + (r + s)
        square_total += (p * p + q * q) + (r * r + s * s)
    destination = partial_sums + (branch * tl.num_programs(0) + program) * 64 + channels
    tl.store(destination, tl.sum(total, 0))
    tl.store(destination + 32, tl.sum(square_total, 0))


@triton.jit
def _reduce_partial_sums(
    partial_sums: tl.tensor,
    branch: tl.tensor,
    channels: tl.tensor,
    program_count: tl.tensor,
    MAX_PROGRAM_COUNT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    rows = tl.arange(0, MAX_PROGRAM_COUNT)[:, None]
    source = partial_sums + (branch * program_count + rows) * 64 + channels[None, :]
    return tl.sum(tl.load(source, rows < program_count, 0), 0), tl.sum(tl.load(source + 32, rows < program_count, 0), 0)


@triton.jit(do_not_specialize=["program_count"])
def compute_statistics(
    partial_sums: tl.tensor,
    statistics: tl.tensor,
    moments: tl.tensor,
    value_count: tl.tensor,
    eps: tl.tensor,
    program_count: tl.tensor,
    MAX_PROGRAM_COUNT: tl.constexpr,
) -> None:
    branch, channels = tl.program_id(0), tl.program_id(1) * 4 + tl.arange(0, 4)
    total, square_total = _reduce_partial_sums(partial_sums, branch, channels, program_count, MAX_PROGRAM_COUNT)
    mean = total / value_count
    variance = tl.maximum(square_total / value_count - mean * mean, 0)
    offsets = branch * 64 + channels
    tl.store(statistics + offsets, mean)
    tl.store(statistics + offsets + 32, variance * value_count / (value_count - 1))
    tl.store(moments + offsets, mean)
    tl.store(moments + offsets + 32, tl.rsqrt(variance + eps))


@triton.jit
def normalise_pooled(
    output: tl.tensor, moments: tl.tensor, pixel_count: tl.tensor, BRANCH_COUNT: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> None:
    branch, channels = tl.program_id(1), tl.arange(0, 32)[None, :]
    pixels = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[:, None]
    mean, scale = tl.load(moments + branch * 64 + channels), tl.load(moments + branch * 64 + 32 + channels)
    pointers, mask = output + (pixels * BRANCH_COUNT + branch) * 32 + channels, pixels < pixel_count
    tl.store(pointers, tl.maximum((tl.load(pointers, mask, 0).to(tl.float32) - mean) * scale, 0), mask)


@triton.jit
def sum_gradient(
    output: tl.tensor,
    gradient: tl.tensor,
    partial_sums: tl.tensor,
    pixel_count: tl.tensor,
    BRANCH_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STEP_COUNT: tl.constexpr,
) -> None:
    program, branch, channels = tl.program_id(0), tl.program_id(1), tl.arange(0, 32)
    total, product_total = tl.zeros((BLOCK_SIZE, 32), tl.float32), tl.zeros((BLOCK_SIZE, 32), tl.float32)
    for step in range(STEP_COUNT):
        pixels = (program * STEP_COUNT + step) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[:, None]
        offsets, mask = (pixels * BRANCH_COUNT + branch) * 32 + channels[None, :], pixels < pixel_count
        value = tl.load(output + offsets, mask, 0).to(tl.float32)
        g = tl.load(gradient + offsets, mask, 0).to(tl.float32)
        total += tl.where(value > 0, g, 0)
        product_total += g * value
    destination = partial_sums + (branch * tl.num_programs(0) + program) * 64 + channels
    tl.store(destination, tl.sum(total, 0))
    tl.store(destination + 32, tl.sum(product_total, 0))


@triton.jit(do_not_specialize=["program_count"])
def compute_gradient_terms(
    partial_sums: tl.tensor,
    moments: tl.tensor,
    terms: tl.tensor,
    value_count: tl.tensor,
    program_count: tl.tensor,
    MAX_PROGRAM_COUNT: tl.constexpr,
) -> None:
    """BatchNorm's gradient is slope * map + intercept + scale * g."""
    branch, channels = tl.program_id(0), tl.program_id(1) * 4 + tl.arange(0, 4)
    total, product_total = _reduce_partial_sums(partial_sums, branch, channels, program_count, MAX_PROGRAM_COUNT)
    offsets = branch * 64 + channels
    mean, scale = tl.load(moments + offsets), tl.load(moments + offsets + 32)
    slope = -scale * scale * product_total / value_count
    tl.store(terms + offsets, slope)
    tl.store(terms + offsets + 32, -scale * total / value_count - slope * mean)


@triton.jit(do_not_specialize=["width"])
def scatter_gradient(
    maps0: tl.tensor,
    maps1: tl.tensor,
    maps2: tl.tensor,
    maps3: tl.tensor,
    output: tl.tensor,
    gradient: tl.tensor,
    moments: tl.tensor,
    terms: tl.tensor,
    pixel_count: tl.tensor,
    width: tl.tensor,
    BRANCH_COUNT: tl.constexpr,
    PACKED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Overwrite the maps with their gradient. As in Caffe, a tie goes to the first maximum."""
    branch, channels = tl.program_id(1), tl.arange(0, 32)[None, :]
    row_stride = 64 if PACKED else width * 64
    pixels = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = (pixels < pixel_count)[:, None]
    window = _select_pointer(branch, maps0, maps1, maps2, maps3) + _compute_window_offsets(pixels, width, PACKED)
    p = tl.load(window, mask, 0).to(tl.float32)
    q = tl.load(window + 32, mask, 0).to(tl.float32)
    r = tl.load(window + row_stride, mask, 0).to(tl.float32)
    s = tl.load(window + row_stride + 32, mask, 0).to(tl.float32)
    slope, intercept = tl.load(terms + branch * 64 + channels), tl.load(terms + branch * 64 + 32 + channels)
    offsets = (pixels[:, None] * BRANCH_COUNT + branch) * 32 + channels
    g = tl.load(gradient + offsets, mask, 0).to(tl.float32) * tl.load(moments + branch * 64 + 32 + channels)
    g = tl.where(tl.load(output + offsets, mask, 0).to(tl.float32) > 0, g, 0)
    upper = tl.where(tl.maximum(p, q) >= tl.maximum(r, s), g, 0)
    lower = g - upper
    tl.store(window, slope * p + intercept + tl.where(p >= q, upper, 0), mask)
    tl.store(window + 32, slope * q + intercept + tl.where(p >= q, 0, upper), mask)
    tl.store(window + row_stride, slope * r + intercept + tl.where(r >= s, lower, 0), mask)
    tl.store(window + row_stride + 32, slope * s + intercept + tl.where(r >= s, 0, lower), mask)
