"""Random shift, zoom, erasing and colour jitter, for numpy and torch. The paper uses none of them.

``draw_transforms`` is a pure function of seed and iteration, so a resumed run sees the images of an unbroken one.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mscan.layers.arrays import Array, create_range
from mscan.layers.batches import DataLayerConfig
from mscan.layers.sampling import Crop
from mscan.prototxt.recipe import MEAN_BGR, PIXEL_SCALE

ERASED_AREA_RANGE = (0.02, 0.33)  # as a fraction of the image
MAX_ERASED_ASPECT_RATIO = 3.0  # relative to the image's; with this limit the largest box still fits
_LUMA_BGR = np.array([0.114, 0.587, 0.299])
_SCALED_MEAN = np.array(MEAN_BGR) * PIXEL_SCALE
_RNG_STREAM = 1  # Separates these draws from the permutations of layers/batches.py.


def _draw_thetas(config: DataLayerConfig, rng: np.random.RandomState) -> np.ndarray:
    """Return (s_x, t_x, s_y, t_y) of Eq. 1, shape (B, 4). In these coordinates the image is 2 wide and 2 high."""
    zoom, shift_x, shift_y = rng.uniform(-1, 1, (3, config.batch_size))
    scale = 1 + config.zoom * zoom
    return np.stack([scale, 2 * config.shift * shift_x, scale, config.shift * shift_y], 1)


def _draw_colour_maps(config: DataLayerConfig, rng: np.random.RandomState) -> np.ndarray:
    """Return an affine map [matrix | offset] of preprocessed BGR values, flattened from (B, 3, 4) to (B, 12)."""
    brightness, contrast, saturation = 1 + config.jitter * rng.uniform(-1, 1, (3, config.batch_size, 1, 1))
    gains = brightness * (1 + config.jitter / 3 * rng.uniform(-1, 1, (config.batch_size, 3, 1)))
    matrix = gains * (saturation * np.eye(3) + (1 - saturation) * _LUMA_BGR)
    offset = matrix @ _SCALED_MEAN - _SCALED_MEAN  # The matrix acts on pixels that still include the mean.
    return np.concatenate([contrast * matrix, offset[:, :, None]], 2).reshape(-1, 12)


def _draw_boxes(config: DataLayerConfig, rng: np.random.RandomState) -> np.ndarray:
    """Return (left, top, right, bottom) as fractions of the image, shape (B, 4). An empty box erases nothing."""
    area = rng.uniform(*ERASED_AREA_RANGE, config.batch_size) * (rng.rand(config.batch_size) < config.erase)
    aspect_ratio = MAX_ERASED_ASPECT_RATIO ** rng.uniform(-1, 1, config.batch_size)
    size = np.sqrt(np.stack([area * aspect_ratio, area / aspect_ratio], 1))
    corner = rng.rand(config.batch_size, 2) * (1 - size)
    return np.concatenate([corner, corner + size], 1)


def draw_transforms(config: DataLayerConfig, iteration: int) -> np.ndarray:
    """Return the random parameters of one batch, float32 (B, 20): theta (4), colour map (12) and erased box (4)."""
    rng = np.random.RandomState([config.seed or 0, iteration, _RNG_STREAM])
    columns = [_draw_thetas(config, rng), _draw_colour_maps(config, rng), _draw_boxes(config, rng)]
    return np.concatenate(columns, 1).astype(np.float32)


def _create_interval_mask(start: Array, end: Array, size: int, library: Any) -> Array:
    """Return which of ``size`` pixels lie between the fractions ``start`` and ``end`` (B,), shape (B, size)."""
    centers = (create_range(size, start, library) + 0.5) / size
    return (centers >= start[:, None]) & (centers < end[:, None])


def apply_transforms(images: Array, transforms: Array, library: Any) -> Array:
    """Augment a batch. Erased pixels, and those shifted in from outside, get the mean colour, which is 0.

    Args:
        images: preprocessed BGR images, shape (B, 3, H, W).
        transforms: the result of ``draw_transforms``, shape (B, 20).
        library: numpy or torch.

    Returns:
        The augmented images, shape (B, 3, H, W).
    """
    image_count, channel_count, height, width = images.shape
    colour_maps = transforms[:, 4:16].reshape(image_count, 3, 4)
    coloured = colour_maps[:, :, :3] @ images.reshape(image_count, channel_count, -1)
    coloured += colour_maps[:, :, 3:]
    warped = Crop(coloured.reshape(images.shape), transforms[:, :4], (height, width), library).pixels
    column_mask = _create_interval_mask(transforms[:, 16], transforms[:, 18], width, library)
    row_mask = _create_interval_mask(transforms[:, 17], transforms[:, 19], height, library)
    return warped * ~(row_mask[:, None, :, None] & column_mask[:, None, None, :])
