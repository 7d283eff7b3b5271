"""Decodes images with Pillow, and resizes them with OpenCV to the pixels of a store or a net: uint8 BGR (3, H, W)."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from mscan.data_prep.dataset import ImageSource
from mscan.data_prep.errors import MscanError

MAX_PIXEL_COUNT = 64_000_000
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_EXIF_ORIENTATION_TAG = 0x0112


def decode_image(file: Path | IO[bytes], name: str) -> np.ndarray:
    """Return ``convert_to_rgb`` of an image file. Error messages refer to it as ``name``."""
    try:
        with Image.open(file, formats=IMAGE_FORMATS) as image:
            return convert_to_rgb(image, name)
    except Image.DecompressionBombError as error:
        raise _create_size_error(name) from error
    except Image.UnidentifiedImageError as error:
        raise MscanError(f"{name} is corrupt, or not in a supported format ({', '.join(IMAGE_FORMATS)})") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise MscanError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def convert_to_rgb(image: Image.Image, name: str) -> np.ndarray:
    """Return uint8 RGB (H, W, 3), with EXIF orientation applied. As in Caffe, alpha is dropped and 16 bits become 8."""
    if image.width * image.height > MAX_PIXEL_COUNT:  # Only the header has been read so far.
        raise _create_size_error(name)
    if image.mode == "F":
        raise MscanError(f"{name} has floating-point pixels of unknown range; save it with 8 or 16 bits")
    if image.getexif().get(_EXIF_ORIENTATION_TAG, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
        high_bytes = np.asarray(image).clip(0, 65535) >> 8
        image = Image.fromarray(high_bytes.astype(np.uint8))
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def convert_to_pixels(rgb: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Resize uint8 RGB (any height, any width, 3) to uint8 BGR (3, *image_size), as ``convert_imageset`` does."""
    import cv2  # Importing it takes 0.1 s, and listing a dataset does not need it.

    height, width = image_size
    resized = cv2.resize(rgb, (width, height), interpolation=cv2.INTER_LINEAR)
    return np.ascontiguousarray(resized.transpose(2, 0, 1)[::-1])


def load_pixels(source: ImageSource, names: Sequence[str], image_size: tuple[int, int]) -> np.ndarray:
    """Return the named images as uint8 BGR (N, 3, *image_size)."""
    return np.stack([convert_to_pixels(source.load_image(name), image_size) for name in names])


def _create_size_error(name: str) -> MscanError:
    return MscanError(f"{name} has more than {MAX_PIXEL_COUNT:,} pixels, the limit; crop it to the person")
