"""Eq. 1: bilinear crops under theta = (s_x, t_x, s_y, t_y), and their gradients, for numpy and torch.

Scale and translation are separable, so a crop is ``Wy @ image @ Wx.T`` with two small matrices of bilinear weights.
"""

from __future__ import annotations

from typing import Any

from mscan.layers.arrays import Array, create_range


class AxisSampler:
    """Output pixel i of M reads the N input pixels at position (s * (2i/M - 1) + t + 1) * N/2, with zero outside.

    Args:
        scale: s, shape (B,).
        shift: t, shape (B,).
        output_size: M.
        input_size: N.
        library: numpy or torch.
    """

    def __init__(self, scale: Array, shift: Array, output_size: int, input_size: int, library: Any) -> None:
        self._library = library
        self._input_size = input_size
        self._grid = create_range(output_size, scale, library) * (2 / output_size) - 1
        self._positions = (scale[:, None] * self._grid + shift[:, None] + 1) * (input_size / 2)
        self._lower_indices = library.floor(self._positions)

    def _create_range(self, count: int) -> Array:
        return create_range(count, self._positions, self._library)

    def compute_weights(self) -> Array:
        """Return the bilinear weights, shape (B, M, N)."""
        distances = abs(self._positions[:, :, None] - self._create_range(self._input_size))
        return (1 - distances).clip(0, 1)

    def compute_slopes(self) -> Array:
        """Return d weights / d position, shape (B, M, N): -1 at the lower neighbour and +1 at the upper one."""
        offsets = self._create_range(self._input_size) - (self._lower_indices[:, :, None] + 0.5)
        return offsets * (3 - 2 * abs(offsets)).clip(0, 2)

    def sample_rows(self, rows: Array) -> tuple[Array, Array]:
        """Return ``weights @ rows`` and ``slopes @ rows``, each (B, M, K), by gathering from ``rows`` (B, N, K)."""
        library = self._library
        flat_rows = rows.reshape(-1, rows.shape[2])
        image_offsets = self._create_range(rows.shape[0])[:, None] * self._input_size
        neighbours = []
        for indices in (self._lower_indices, self._lower_indices + 1):
            inside_mask = (indices >= 0) & (indices < self._input_size)
            flat_indices = image_offsets + library.where(inside_mask, indices, 0)
            gathered = flat_rows[library.asarray(flat_indices, dtype=library.int64)]
            gathered *= inside_mask[:, :, None]
            neighbours.append(gathered)
        sampled, slopes = neighbours
        slopes -= sampled
        sampled += slopes * (self._positions - self._lower_indices)[:, :, None]
        return sampled, slopes

    def compute_gradients(self, position_gradient: Array) -> list[Array]:
        """Return the gradients of scale and shift, each (B,), from d loss / d position (B, M)."""
        half_size = self._input_size / 2
        return [(position_gradient * self._grid).sum(1) * half_size, position_gradient.sum(1) * half_size]


def _flatten_rows(images: Array) -> Array:
    """Reshape (B, C, H, W) to (B, H, C * W)."""
    return images.swapaxes(1, 2).reshape(images.shape[0], images.shape[2], -1)


class Crop:
    """The crops of Eq. 1, in the attribute ``pixels``, shape (B, C, h, w).

    Args:
        images: shape (B, C, H, W).
        theta: (s_x, t_x, s_y, t_y) of each image, shape (B, 4).
        size: (h, w).
        library: numpy or torch.
    """

    def __init__(self, images: Array, theta: Array, size: tuple[int, int], library: Any) -> None:
        self._image_shape = images.shape
        image_count, channel_count, height, width = images.shape
        crop_height, crop_width = size
        self._x_sampler = AxisSampler(theta[:, 0], theta[:, 1], crop_width, width, library)
        self._y_sampler = AxisSampler(theta[:, 2], theta[:, 3], crop_height, height, library)
        rows, self._row_slopes = self._y_sampler.sample_rows(_flatten_rows(images))
        self._rows = rows.reshape(image_count, -1, width)
        self._x_weights = self._x_sampler.compute_weights()
        pixels = self._rows @ self._x_weights.swapaxes(1, 2)
        self.pixels = pixels.reshape(image_count, crop_height, channel_count, crop_width).swapaxes(1, 2)

    def compute_gradients(self, pixel_gradient: Array, include_images: bool) -> tuple[list[Array], Array]:
        """Back-propagate ``pixel_gradient``, which is d loss / d pixels, shape (B, C, h, w).

        Returns:
            The four columns of d loss / d theta, each (B,), and d loss / d images (B, C, H, W) if ``include_images``,
            otherwise None.
        """
        image_count, channel_count, height, width = self._image_shape
        gradient = _flatten_rows(pixel_gradient).reshape(image_count, -1, pixel_gradient.shape[3])
        row_gradient = (gradient @ self._x_weights).reshape(image_count, -1, channel_count * width)
        x_gradient = ((gradient.swapaxes(1, 2) @ self._rows) * self._x_sampler.compute_slopes()).sum(2)
        y_gradient = (row_gradient * self._row_slopes).sum(2)
        columns = self._x_sampler.compute_gradients(x_gradient) + self._y_sampler.compute_gradients(y_gradient)
        if not include_images:
            return columns, None
        image_gradient = self._y_sampler.compute_weights().swapaxes(1, 2) @ row_gradient
        return columns, image_gradient.reshape(image_count, height, channel_count, width).swapaxes(1, 2)


def compute_boxes(theta: Array) -> list[Array]:
    """Return the left, top, right and bottom edges of the crops under ``theta`` (..., 4), as fractions of the image."""
    scale_x, shift_x, scale_y, shift_y = (theta[..., column] for column in range(4))
    edges = (shift_x - scale_x, shift_y - scale_y, shift_x + scale_x, shift_y + scale_y)
    return [(edge + 1) / 2 for edge in edges]
