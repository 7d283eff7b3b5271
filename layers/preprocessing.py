"""Section 4.2, "Data Preprocessing", after the resize. Training and extraction use this on both engines."""

from __future__ import annotations

import numpy as np

from mscan.layers.arrays import Array
from mscan.prototxt.recipe import MEAN_BGR, PIXEL_SCALE

MEAN = np.array(MEAN_BGR, np.float32).reshape(3, 1, 1)


def preprocess_pixels(pixels: Array, mean: Array = MEAN) -> Array:
    """Convert uint8 BGR (B, 3, H, W) to a net's float32 input. For a tensor, pass ``MEAN`` as a tensor too."""
    return (pixels - mean) * PIXEL_SCALE
