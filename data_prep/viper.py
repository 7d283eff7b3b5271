"""VIPeR (Gray, Brennan and Tao, PETS 2007). It has no official splits, so each split is a seeded half."""

import posixpath
import re
from collections import Counter
from pathlib import Path

import numpy as np

from mscan.data_prep.dataset import Dataset, ImageSet, describe_count_differences
from mscan.data_prep.errors import MscanError
from mscan.data_prep.file_tree import FileTree
from mscan.data_prep.labelling import NamingRule, label_images
from mscan.data_prep.specs import DatasetConfig

SPLIT_COUNT = 100  # as in the author's later code; fine-tuning uses the first three
OFFICIAL_IDENTITY_COUNT = 632
NAMING_RULE = NamingRule(
    {"cam_a": "query", "cam_b": "gallery"},
    re.compile(r"(?P<pid>\d+)_\d+(\.\w+)+"),
    "not named like VIPeR's 001_45.bmp",
)
_CAMERA_BY_SUBSET = {"query": 1, "gallery": 2}


def read_viper(path: Path, config: DatasetConfig) -> Dataset:
    """Read the probes from camera a, and the gallery from camera b."""
    tree = FileTree(path)
    root = tree.find_dataset_root(config.spec.title, *NAMING_RULE.subset_by_directory)
    directories = {subset: posixpath.join(root, name) for name, subset in NAMING_RULE.subset_by_directory.items()}
    records = [
        (label.name, int(label.identity), _CAMERA_BY_SUBSET[subset])
        for subset, directory in directories.items()
        for label in label_images(tree.list_images(directory), NAMING_RULE, root, tree.format_path)
    ]
    all_images = ImageSet.from_records(records)
    identities = np.unique(all_images.pids)

    subsets = {"train": all_images}
    for subset, camera in _CAMERA_BY_SUBSET.items():
        subsets[subset] = all_images.select_rows(all_images.cameras == camera)
        _check_one_image_per_identity(subsets[subset], identities, tree.format_path(directories[subset]))
    if len(identities) < 4:
        message = f"expected {OFFICIAL_IDENTITY_COUNT} identities; found {len(identities)}"
        raise MscanError(f"{tree.format_path(root)}: {message}")

    rng = np.random.RandomState(config.seed)
    splits = np.sort([rng.permutation(identities)[: len(identities) // 2] for _ in range(SPLIT_COUNT)])
    notes = describe_count_differences(config, {"identities": (len(identities), OFFICIAL_IDENTITY_COUNT)})
    return Dataset(config, tree, subsets, notes, splits)


def _check_one_image_per_identity(images: ImageSet, identities: np.ndarray, directory: str) -> None:
    image_counts = Counter(images.pids.tolist())
    for pid in identities.tolist():
        if image_counts[pid] != 1:
            raise MscanError(f"{directory}: expected one image of identity {pid:03}; found {image_counts[pid]}")
