"""Draws synthetic pedestrians in Market-1501's layout, for the demo and the tests.

An identity is defined by its clothes. Background, brightness and pose vary between images, so that raw colours and
an untrained net score low, and a short training scores high.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mscan.data_prep.dataset import JUNK
from mscan.data_prep.files import write_atomically
from mscan.data_prep.market1501 import SUBSET_DIRECTORIES, SYNTHETIC_MARKER

type Colour = tuple[int, int, int]

_HEIGHT, _WIDTH = 128, 64
_SUPERSAMPLING = 2  # Images are drawn at this scale and then reduced, which anti-aliases the edges.
_CAMERA_COUNT = 3
_QUERY_CAMERA_COUNT = 2
_DISTRACTOR = 0


@dataclass(frozen=True)
class Appearance:
    skin_colour: Colour
    hair_colour: Colour
    top_colour: Colour
    stripe_colour: Colour
    bottom_colour: Colour
    stripe_count: int
    wears_shorts: bool


def sample_appearance(rng: np.random.RandomState) -> Appearance:
    skin_tone = rng.uniform(0.45, 1)
    return Appearance(
        skin_colour=(int(245 * skin_tone), int(200 * skin_tone), int(165 * skin_tone)),
        top_colour=_sample_colour(rng),
        stripe_colour=_sample_colour(rng),
        bottom_colour=_sample_colour(rng),
        hair_colour=_sample_colour(rng, 10, 80),
        stripe_count=rng.choice([0, 0, 1, 3]),
        wears_shorts=rng.rand() < 0.3,
    )


def draw_pedestrian(appearance: Appearance, rng: np.random.RandomState) -> Image.Image:
    """Return one image, 64 pixels wide and 128 high."""
    image = _draw_background(rng)
    _draw_figure(ImageDraw.Draw(image), appearance, rng)
    brightness = rng.uniform(0.9, 1.1)
    noise = rng.normal(0, 4, (_HEIGHT, _WIDTH, 3))
    pixels = np.asarray(image.reduce(_SUPERSAMPLING)) * brightness + noise
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_market(
    output_path: Path, train_identity_count: int, test_identity_count: int, images_per_camera: int, seed: int = 1
) -> None:
    """Write a dataset with three cameras. ``images_per_camera`` applies to each training identity."""
    rng = np.random.RandomState(seed)
    with write_atomically(output_path) as root:
        for directory in SUBSET_DIRECTORIES.values():
            (root / directory).mkdir(parents=True)
        (root / SYNTHETIC_MARKER).write_text("These images are synthetic, drawn by mscan.\n", encoding="utf-8")

        def save_image(subset: str, pid: int, appearance: Appearance, camera: int, frame: int) -> None:
            pid_text = str(pid) if pid == JUNK else f"{pid:04}"
            path = root / SUBSET_DIRECTORIES[subset] / f"{pid_text}_c{camera}s1_{frame:06}_00.jpg"
            draw_pedestrian(appearance, rng).save(path, quality=92)

        for pid in range(1, train_identity_count + test_identity_count + 1):
            appearance = sample_appearance(rng)
            for camera in range(1, _CAMERA_COUNT + 1):
                if pid <= train_identity_count:
                    frame_subsets = ["train"] * images_per_camera
                elif camera <= _QUERY_CAMERA_COUNT:
                    frame_subsets = ["gallery", "query", "multi_query", "multi_query"]
                else:
                    frame_subsets = ["gallery"]
                for frame, subset in enumerate(frame_subsets):
                    save_image(subset, pid, appearance, camera, frame)
        for frame in range(test_identity_count // 4):
            for pid in (_DISTRACTOR, JUNK):
                save_image("gallery", pid, sample_appearance(rng), frame % _CAMERA_COUNT + 1, frame)


def _sample_colour(rng: np.random.RandomState, low: int = 0, high: int = 256) -> Colour:
    red, green, blue = rng.randint(low, high, 3).tolist()
    return red, green, blue


def _draw_background(rng: np.random.RandomState) -> Image.Image:
    image = Image.new("RGB", (_WIDTH * _SUPERSAMPLING, _HEIGHT * _SUPERSAMPLING), _sample_colour(rng))
    canvas = ImageDraw.Draw(image)
    horizon = rng.randint(60, 100) * _SUPERSAMPLING
    canvas.rectangle((0, horizon, image.width, image.height), _sample_colour(rng))
    for _ in range(4):
        left = rng.randint(-20, 64) * _SUPERSAMPLING
        top = rng.randint(-20, 110) * _SUPERSAMPLING
        right = left + rng.randint(8, 30) * _SUPERSAMPLING
        bottom = top + rng.randint(15, 60) * _SUPERSAMPLING
        canvas.rectangle((left, top, right, bottom), _sample_colour(rng))
    return image


def _draw_figure(canvas: ImageDraw.ImageDraw, appearance: Appearance, rng: np.random.RandomState) -> None:
    scale = rng.uniform(0.88, 1.02) * _SUPERSAMPLING
    center_x = (_WIDTH / 2 + rng.uniform(-3, 3)) * _SUPERSAMPLING
    center_y = (_HEIGHT / 2 + rng.uniform(-4, 4)) * _SUPERSAMPLING
    stride, arm_swing = rng.uniform(0, 7), rng.uniform(0, 4)

    def transform_points(*points: tuple[float, float]) -> list[tuple[float, float]]:
        """Map offsets from the figure's centre to canvas coordinates."""
        return [(center_x + x * scale, center_y + y * scale) for x, y in points]

    shin_colour = appearance.skin_colour if appearance.wears_shorts else appearance.bottom_colour
    for side in (-1, 1):
        foot_x, hand_x = (6 + stride) * side, (17 + arm_swing) * side
        hip, knee, foot = (6 * side, 2), ((6 + stride / 2) * side, 32), (foot_x, 56)
        canvas.line(transform_points(knee, foot), shin_colour, int(11 * scale))
        canvas.line(transform_points(hip, knee), appearance.bottom_colour, int(14 * scale))
        canvas.ellipse(transform_points((foot_x - 7, 53), (foot_x + 7, 61)), appearance.hair_colour)
        canvas.line(transform_points((14 * side, -36), (hand_x, 0)), appearance.top_colour, int(7 * scale))
        canvas.ellipse(transform_points((hand_x - 3, -2), (hand_x + 3, 6)), appearance.skin_colour)
    canvas.polygon(transform_points((-15, -39), (15, -39), (13, 5), (-13, 5)), appearance.top_colour)
    for stripe in range(appearance.stripe_count):
        stripe_y = -39 + 44 * (stripe + 1) / (appearance.stripe_count + 1)
        canvas.line(transform_points((-14, stripe_y), (14, stripe_y)), appearance.stripe_colour, int(4 * scale))
    canvas.ellipse(transform_points((-8, -60), (8, -42)), appearance.hair_colour)
    canvas.ellipse(transform_points((-7, -54), (7, -39)), appearance.skin_colour)
