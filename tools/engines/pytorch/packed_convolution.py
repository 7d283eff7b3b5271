"""The first convolution (5 x 5, 3 channels) in a form that suits tensor cores.

Space-to-depth turns each 2 x 2 block of the image into 16 channels (12 used). One 3 x 3 convolution then computes
the four elements of each pooling window as 4 x 32 channels.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional


def _pack_blocks(maps: Tensor) -> Tensor:
    """Convert (N, 3, H, W) to (N, H/2, W/2, 16)."""
    blocks = maps.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
    return functional.pad(blocks.permute(0, 2, 4, 3, 5, 1).flatten(3), (0, 4))


@cache
def _build_selection_matrix(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the 0/1 matrix (4, 75, 144) from a channels-last 5 x 5 filter to its four packed 3 x 3 filters."""
    basis = torch.eye(75).view(75, 5, 5, 3).permute(0, 3, 1, 2)
    shifted = [functional.pad(basis, (column, 1 - column, row, 1 - row)) for row in (0, 1) for column in (0, 1)]
    return torch.stack([_pack_blocks(filters).flatten(1) for filters in shifted]).to(device, dtype)


def convolve_packed(images: Tensor, weight: Tensor) -> Tensor:
    """Convolve ``images`` (N, 3, H, W) with ``weight`` (32, 3, 5, 5) and padding 2. Returns (N, 128, H/2, W/2)."""
    filters = weight.permute(0, 2, 3, 1).flatten(1) @ _build_selection_matrix(weight.device, weight.dtype)
    blocks = _pack_blocks(images.to(weight.dtype))
    return functional.conv2d(blocks.permute(0, 3, 1, 2), filters.view(-1, 3, 3, 16).permute(0, 3, 1, 2), padding=1)
