"""What the maths needs in order to run on both numpy arrays and torch tensors."""

from __future__ import annotations

from typing import Any

Array = Any  # a numpy array or a torch tensor


def create_range(count: int, like: Array, library: Any) -> Array:
    """Return 0..count-1 with the dtype and device of ``like``. ``library`` is numpy or torch."""
    if library.__name__ == "torch":
        return library.arange(count, dtype=like.dtype, device=like.device)
    return library.arange(count, dtype=like.dtype)
