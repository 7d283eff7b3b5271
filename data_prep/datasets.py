"""Selects the reader for a dataset's name, or for a directory's layout."""

import pkgutil
from dataclasses import replace
from pathlib import Path

from mscan.data_prep.cuhk03_file import Cuhk03File, find_cuhk03_file
from mscan.data_prep.dataset import Dataset, ImageSource
from mscan.data_prep.errors import MscanError
from mscan.data_prep.file_tree import FileTree
from mscan.data_prep.specs import DATASET_SPECS, UNLABELLED, USER_DATASET, DatasetConfig


def read_dataset(path: Path, config: DatasetConfig) -> Dataset:
    """List and label the images at ``path``. No image is decoded."""
    spec = config.spec
    if config.variant and not spec.default_variant:
        raise MscanError(f"--boxes is for CUHK03, and {path} is read as {config.name}")
    read = pkgutil.resolve_name(f"mscan.data_prep.{spec.reader}")
    return read(path, replace(config, variant=config.variant or spec.default_variant))


def detect_dataset_name(path: Path) -> str:
    """Return the name of the dataset whose layout ``path`` has."""
    if find_cuhk03_file(path):
        return "cuhk03"
    tree = FileTree(path)
    for spec in DATASET_SPECS.values():
        # One marker is enough: the reader then names the directories that are missing.
        if spec.marker_directories and tree.find_parent(*spec.marker_directories) is not None:
            return spec.name
    root = tree.find_parent("query")
    if root is not None and "gallery" in tree.list_directories(root):
        return USER_DATASET
    return UNLABELLED


def open_image_source(path: Path, variant: str | None = None) -> ImageSource:
    """Open the images of a features file from its ``source`` and ``dataset_variant`` attributes."""
    return Cuhk03File(path, variant) if variant else FileTree(path)
