import struct
import subprocess
import zlib

import lmdb
import numpy as np
import pytest
from PIL import Image

from mscan.data_prep.errors import MscanError
from mscan.data_prep.images import convert_to_pixels, decode_image
from mscan.prototxt.schema import Datum
from tests.layouts import write_noise_image

RGB = np.random.RandomState(0).randint(0, 256, (50, 30, 3), np.uint8)
GREY = RGB[:, :, 0]
GREY_AS_RGB = np.dstack([GREY] * 3)


@pytest.mark.parametrize(("height", "width"), [(160, 64), (256, 128)])
def test_resize_is_bit_equal_to_convert_imageset(caffe, tmp_path, height, width):
    sizes = [(64, 128), (48, 128), (128, 256), (128, 320), (64, 160), (1, 1), (3, 500), (97, 251), (701, 933)]
    paths = [write_noise_image(tmp_path / f"{index}.png", size, index) for index, size in enumerate(sizes)]
    (tmp_path / "list").write_text("".join(f"{path.name} 0\n" for path in paths))
    command = [caffe.binary.with_name("convert_imageset"), f"-resize_height={height}", f"-resize_width={width}"]
    subprocess.run([*command, "./", "list", "expected"], cwd=tmp_path, env=caffe.get_environment(), check=True)
    with lmdb.open(str(tmp_path / "expected"), readonly=True) as database, database.begin() as transaction:
        records = [Datum.FromString(value) for _, value in transaction.cursor()]
    for path, record in zip(paths, records, strict=True):
        actual = convert_to_pixels(decode_image(path, path.name), (height, width))
        assert np.array_equal(actual.ravel(), np.frombuffer(record.data, np.uint8)), path.name


def create_oriented_image(orientation, array):
    """Return an image, and the options that save it with an EXIF orientation."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    return Image.fromarray(array), {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "save_options", "expected"),
    [
        ("a.PNG", Image.fromarray(RGB), {}, RGB),
        ("a.bmp", Image.fromarray(RGB), {}, RGB),
        ("a.tif", Image.fromarray(RGB), {}, RGB),
        ("a.webp", Image.fromarray(RGB), {"lossless": True}, RGB),
        ("png-content.jpg", Image.fromarray(RGB), {"format": "PNG"}, RGB),
        ("alpha.png", Image.fromarray(np.dstack([RGB, GREY])), {}, RGB),
        ("grey.png", Image.fromarray(GREY), {}, GREY_AS_RGB),
        ("grey-alpha.png", Image.fromarray(RGB[:, :, :2]), {}, GREY_AS_RGB),
        ("palette.png", Image.fromarray(GREY).convert("P"), {"transparency": b"\x80\x40"}, GREY_AS_RGB),
        ("16-bit.png", Image.fromarray(GREY.astype(np.uint16) * 257), {}, GREY_AS_RGB),
        ("16-bit.tif", Image.fromarray(GREY.astype(np.uint16) * 257), {}, GREY_AS_RGB),
        ("rotated.png", *create_oriented_image(6, np.rot90(RGB)), RGB),
        ("rotated.tif", *create_oriented_image(8, np.rot90(RGB, -1)), RGB),
        ("mirrored.png", *create_oriented_image(2, RGB[:, ::-1]), RGB),
    ],
)
def test_every_format_and_mode_decodes_to_rgb(tmp_path, name, image, save_options, expected):
    image.save(tmp_path / name, **save_options)
    assert np.array_equal(decode_image(tmp_path / name, name), expected)


def test_exif_orientation_of_a_jpeg_is_applied(tmp_path):
    image, save_options = create_oriented_image(6, np.rot90(RGB))
    image.save(tmp_path / "tagged.jpg", **save_options)
    image.save(tmp_path / "untagged.jpg")
    expected = np.rot90(decode_image(tmp_path / "untagged.jpg", ""), -1)
    assert np.array_equal(decode_image(tmp_path / "tagged.jpg", ""), expected)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp"])
@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.6])
def test_truncated_image_is_rejected_by_name(tmp_path, suffix, kept_fraction):
    path = write_noise_image(tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    with pytest.raises(MscanError, match="the name"):
        decode_image(path, "the name")


@pytest.mark.parametrize("side_length", [8_001, 100_000])
def test_oversized_image_is_rejected_from_its_header(tmp_path, side_length):
    data = bytearray(write_noise_image(tmp_path / "a.png").read_bytes())
    data[16:24] = struct.pack(">II", side_length, side_length)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(MscanError, match="more than 64,000,000 pixels"):
        decode_image(tmp_path / "a.png", "a.png")
