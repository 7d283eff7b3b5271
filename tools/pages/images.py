"""Person images for a page, at the size at which the paper's nets see them."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mscan.data_prep.images import convert_to_pixels
from mscan.prototxt.recipe import INPUT_HEIGHT, INPUT_WIDTH
from mscan.tools.pages.rendering import encode_data_url


@dataclass(frozen=True)
class Thumbnail:
    url: str | None  # None if the image no longer exists
    caption: str
    name: str
    css_class: str = ""


def resize_for_display(rgb: np.ndarray) -> np.ndarray:
    """Convert uint8 RGB (H, W, 3) of any size to uint8 RGB (160, 64, 3)."""
    return convert_to_pixels(rgb, (INPUT_HEIGHT, INPUT_WIDTH))[::-1].transpose(1, 2, 0)


def encode_image_url(rgb: np.ndarray | None) -> str | None:
    """Return a JPEG data URL of the resized image, or None for None."""
    if rgb is None:
        return None
    buffer = io.BytesIO()
    Image.fromarray(resize_for_display(rgb)).save(buffer, "JPEG", quality=88)
    return encode_data_url(buffer.getvalue(), "image/jpeg")
