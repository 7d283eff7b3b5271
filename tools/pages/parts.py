"""The rigid and the learned parts of selected images, as in the paper's Figure 4."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np

from mscan.data_prep.dataset import is_real_identity
from mscan.data_prep.errors import MscanError
from mscan.layers.sampling import compute_boxes
from mscan.prototxt.recipe import INPUT_HEIGHT, INPUT_WIDTH, PART_HEIGHT, RIGID_TOPS
from mscan.tools.evaluation.features_file import GROUP_NAMES, FeaturesFile
from mscan.tools.pages.charts import COLOURS, use_style
from mscan.tools.pages.images import resize_for_display
from mscan.tools.search.origin import ImageOrigin

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

# A box is (left, top, right, bottom), in fractions of the image. The order is theta's: lower, middle, upper.
RIGID_BOXES = np.array([(0, top / INPUT_HEIGHT, 1, (top + PART_HEIGHT) / INPUT_HEIGHT) for top in reversed(RIGID_TOPS)])
_DEFAULT_SAMPLE_COUNT = 6
_SAMPLES_PER_ROW = 3


@dataclass(frozen=True)
class PartSample:
    name: str
    image: np.ndarray | None  # uint8 RGB (H, W, 3), or None if the image no longer exists
    boxes: np.ndarray  # of the learned parts, (parts, 4)


def has_parts(file: FeaturesFile) -> bool:
    return "gallery/thetas" in file and "gallery/names" in file


def read_part_samples(file: FeaturesFile, origin: ImageOrigin, image_names: Sequence[str]) -> list[PartSample]:
    """Read the images called ``image_names`` from any group, or else six that are evenly spaced in the gallery."""
    if not has_parts(file):
        raise MscanError(f"{file.path} has no gallery/thetas or no gallery/names; extract with a part or fusion model")
    thetas_by_name: dict[str, np.ndarray] = {}
    for group in GROUP_NAMES if image_names else ["gallery"]:
        if (thetas := file.read_thetas(group)) is not None:
            thetas_by_name |= zip(file.read_names(group), thetas, strict=True)
    if image_names:
        names = [_resolve_image_name(name, list(thetas_by_name), file.path) for name in image_names]
    else:
        names = file.read_names("gallery", _select_default_rows(file.read_array("gallery/pids").ravel()))
    return [
        PartSample(name, origin.load_image(name), np.stack(compute_boxes(thetas_by_name[name]), -1)) for name in names
    ]


def _select_default_rows(pids: np.ndarray) -> np.ndarray:
    row_indices = np.flatnonzero(is_real_identity(pids))
    if not len(row_indices):  # an unlabelled gallery
        row_indices = np.arange(len(pids))
    return np.unique(row_indices[np.linspace(0, len(row_indices) - 1, _DEFAULT_SAMPLE_COUNT).astype(int)])


def _resolve_image_name(requested_name: str, stored_names: list[str], features_path: Path) -> str:
    """Return the longest stored name that ``requested_name`` ends with, or else the only one that ends with it."""
    suffix = "/" + str(PurePosixPath(requested_name))
    if matches := [name for name in stored_names if suffix.endswith(f"/{name}")]:
        return max(matches, key=len)
    matches = [name for name in stored_names if name.endswith(suffix)]
    if not matches:
        raise MscanError(
            f"--images: {features_path} has no image {requested_name!r}; its names are like {stored_names[0]!r}"
        )
    if len(matches) > 1:
        raise MscanError(
            f"--images: {requested_name!r} matches {len(matches)} images of {features_path}, "
            f"such as {matches[0]!r} and {matches[1]!r}; include the directory"
        )
    return matches[0]


def compute_outlines(boxes: np.ndarray, inset_step: int = 0) -> list[tuple[str, float, float, float, float]]:
    """Return the colour, x, y, width and height in pixels of each box, clipped to the image.

    Each box is ``inset_step`` pixels narrower on both sides than the previous one, so that shared edges show.
    """
    outlines = []
    for index, (colour, box) in enumerate(zip(COLOURS, boxes, strict=False)):
        corners = np.sort(np.clip(box, 0, 1).reshape(2, 2), 0) * (INPUT_WIDTH, INPUT_HEIGHT)
        (left, top), (right, bottom) = corners.tolist()
        inset = inset_step * index
        outlines.append((colour, left + inset, top, max(right - left - 2 * inset, 1), max(bottom - top, 1)))
    return outlines


def draw_parts_figure(features_path: Path, source: Path | None, image_names: Sequence[str]) -> Figure:
    """Draw each image with the outlines of its learned parts, beside its rigid and its learned crops.

    Args:
        features_path: A features file of a model with latent parts.
        source: The dataset, if it is no longer where the file records it.
        image_names: As for ``read_part_samples``.
    """
    from matplotlib.figure import Figure

    with FeaturesFile(features_path) as file:
        samples = read_part_samples(file, ImageOrigin.from_attributes(file.attributes, source), image_names)
    column_count = min(len(samples), _SAMPLES_PER_ROW)
    row_count = math.ceil(len(samples) / column_count)
    with use_style():
        figure = Figure(figsize=(2.3 * column_count, 2.25 * row_count))
        panels = figure.subfigures(row_count, column_count, squeeze=False).ravel()
        for panel, sample in zip(panels, samples, strict=False):
            if sample.image is None:
                raise MscanError(f"{features_path}: cannot load image {sample.name!r}; pass the dataset with --source")
            _draw_sample(panel, resize_for_display(sample.image), sample.boxes)
    return figure


def _draw_sample(panel: SubFigure, image: np.ndarray, learned_boxes: np.ndarray) -> None:
    from matplotlib.patches import Rectangle

    columns = panel.add_gridspec(1, 3, width_ratios=(2, 1.2, 1.2), left=0.07, right=0.93, bottom=0.03, top=0.9)
    image_axes = panel.add_subplot(columns[0])
    _show_crop(image_axes, image, np.array([0, 0, 1, 1]), "none")
    image_axes.set_title("image", loc="center", fontsize="small")
    for colour, x, y, width, height in compute_outlines(learned_boxes):
        outline = Rectangle((x, y), width, height, fill=False, edgecolor=colour, linewidth=1.2, clip_on=False)
        image_axes.add_patch(outline)
    for column_index, title, boxes in ((1, "rigid", RIGID_BOXES), (2, "learned", learned_boxes)):
        cells = columns[column_index].subgridspec(len(boxes), 1, hspace=0.08)
        for part_index, box in enumerate(boxes):
            axes = panel.add_subplot(cells[-1 - part_index])  # The first part is the lowest.
            _show_crop(axes, image, box, COLOURS[part_index % len(COLOURS)])
        axes.set_title(title, loc="center", fontsize="small")


def _show_crop(axes: Axes, image: np.ndarray, box: np.ndarray, frame_colour: str) -> None:
    """Stretch ``box`` over the axes as the sampler does: a negative scale mirrors, and the outside is grey."""
    left, top, right, bottom = box * (INPUT_WIDTH, INPUT_HEIGHT, INPUT_WIDTH, INPUT_HEIGHT)
    axes.imshow(image, extent=(0, INPUT_WIDTH, INPUT_HEIGHT, 0), aspect="auto", interpolation="none")
    axes.set(xlim=(left, right), ylim=(bottom, top), xticks=[], yticks=[], facecolor="#777")
    axes.spines[:].set(visible=True, color=frame_colour, linewidth=1.2)
