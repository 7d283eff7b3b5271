"""numba kernels for ``NormPool``: BatchNorm, 2 x 2 max pooling, concatenation and ReLU as one operation.

Separate PyTorch operations read the full-size maps many times; these kernels read them once in each direction.
Maps are (N, H, W, 32), float32 or bfloat16 viewed as uint16. Pooled maps are (N, H/2, W/2, K, 32): K
concatenated branches. The channel count is a constant so that the innermost loops compile to vector instructions.
"""

from typing import Any

import numpy as np
from numba import njit, prange, types
from numba.extending import overload

from mscan.prototxt.recipe import FILTER_COUNT

_kernel = njit(parallel=True, cache=True, nogil=True, error_model="numpy", fastmath={"contract", "nsz"})


def _load_value(stored: Any) -> Any:
    """Convert a stored value to float32."""


def _store_value(value: Any, like: np.ndarray) -> Any:
    """Round a float32 to the nearest value of the dtype of ``like``."""


@overload(_load_value)
def _compile_load(stored: Any) -> Any:
    def from_bfloat16(stored: Any) -> Any:
        return np.uint32(np.uint32(stored) << np.uint32(16)).view(np.float32)

    def pass_through(stored: Any) -> Any:
        return stored

    return from_bfloat16 if stored == types.uint16 else pass_through


@overload(_store_value)
def _compile_store(value: Any, like: Any) -> Any:
    def to_bfloat16(value: Any, like: Any) -> Any:
        return np.uint16(np.uint32(np.float32(value).view(np.uint32) + np.uint32(0x8000)) >> np.uint32(16))

    def pass_through(value: Any, like: Any) -> Any:
        return value

    return to_bfloat16 if like.dtype == types.uint16 else pass_through


@_kernel
def pool_and_sum(maps: np.ndarray, pooled: np.ndarray, branch: int, sums: np.ndarray) -> None:
    """Pool one branch, and put each image's sum and sum of squares in ``sums`` (N, 2, K, 32)."""
    for n in prange(maps.shape[0]):
        total = np.zeros((2, FILTER_COUNT), np.float32)
        for i in range(pooled.shape[1]):
            for j in range(pooled.shape[2]):
                for c in range(FILTER_COUNT):
                    p, q = _load_value(maps[n, 2 * i, 2 * j, c]), _load_value(maps[n, 2 * i, 2 * j + 1, c])
                    r, s = _load_value(maps[n, 2 * i + 1, 2 * j, c]), _load_value(maps[n, 2 * i + 1, 2 * j + 1, c])
                    pooled[n, i, j, branch, c] = _store_value(max(max(p, q), max(r, s)), pooled)
                    total[0, c] += (p + q) + (r + s)
                    total[1, c] += (p * p + q * q) + (r * r + s * s)
        sums[n, :, branch] = total


@_kernel
def normalise_pooled(pooled: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> None:
    """In place, max(0, (pooled - mean) * scale), for ``pooled`` viewed as (N, H/2 * W/2, K, 32)."""
    for n in prange(pooled.shape[0]):
        for i in range(pooled.shape[1]):
            for k in range(pooled.shape[2]):
                for c in range(FILTER_COUNT):
                    value = (_load_value(pooled[n, i, k, c]) - mean[k, c]) * scale[k, c]
                    pooled[n, i, k, c] = _store_value(max(value, np.float32(0)), pooled)


@_kernel
def sum_gradient(output: np.ndarray, gradient: np.ndarray, sums: np.ndarray) -> None:
    """Write each image's sums of the rectified gradient g and of g * output to ``sums`` (N, 2, K, 32)."""
    for n in prange(output.shape[0]):
        total = np.zeros((2, output.shape[2], FILTER_COUNT), np.float32)
        for i in range(output.shape[1]):
            for k in range(output.shape[2]):
                for c in range(FILTER_COUNT):
                    value, g = _load_value(output[n, i, k, c]), _load_value(gradient[n, i, k, c])
                    total[0, k, c] += g if value > 0 else np.float32(0)
                    total[1, k, c] += g * value
        sums[n] = total


@_kernel
def scatter_gradient(
    maps: np.ndarray, output: np.ndarray, gradient: np.ndarray, branch: int, terms: np.ndarray
) -> None:
    """Overwrite one branch's maps with their gradient: a * map + b, plus scale * g at each first maximum.

    ``terms`` is (3, K, 32): a, b and scale.
    """
    for n in prange(maps.shape[0]):
        zero = np.float32(0)
        window = np.empty((4, FILTER_COUNT), maps.dtype)  # Storing to the maps being read would not vectorise.
        for i in range(output.shape[1]):
            for j in range(output.shape[2]):
                for c in range(FILTER_COUNT):
                    p, q = _load_value(maps[n, 2 * i, 2 * j, c]), _load_value(maps[n, 2 * i, 2 * j + 1, c])
                    r, s = _load_value(maps[n, 2 * i + 1, 2 * j, c]), _load_value(maps[n, 2 * i + 1, 2 * j + 1, c])
                    a, b = terms[0, branch, c], terms[1, branch, c]
                    g = _load_value(gradient[n, i, j, branch, c]) * terms[2, branch, c]
                    g = g if _load_value(output[n, i, j, branch, c]) > 0 else zero
                    upper = g if max(p, q) >= max(r, s) else zero
                    lower = g - upper
                    window[0, c] = _store_value(a * p + b + (upper if p >= q else zero), maps)
                    window[1, c] = _store_value(a * q + b + (zero if p >= q else upper), maps)
                    window[2, c] = _store_value(a * r + b + (lower if r >= s else zero), maps)
                    window[3, c] = _store_value(a * s + b + (zero if r >= s else lower), maps)
                for corner in range(4):
                    for c in range(FILTER_COUNT):
                        maps[n, 2 * i + corner // 2, 2 * j + corner % 2, c] = window[corner, c]
