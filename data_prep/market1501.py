"""Market-1501 (Zheng et al., ICCV 2015), release v15.09.15, from its directory or its zip."""

import posixpath
import re
from pathlib import Path

import numpy as np

from mscan.data_prep.dataset import Dataset, ImageSet, describe_count_differences, is_real_identity
from mscan.data_prep.errors import MscanError
from mscan.data_prep.file_tree import FileTree
from mscan.data_prep.labelling import NamingRule, label_images
from mscan.data_prep.specs import DatasetConfig

SUBSET_DIRECTORIES = {
    "train": "bounding_box_train",
    "query": "query",
    "gallery": "bounding_box_test",
    "multi_query": "gt_bbox",
}
OFFICIAL_IMAGE_COUNTS = {"train": 12_936, "query": 3_368, "gallery": 19_732, "multi_query": 25_259}
OFFICIAL_IDENTITY_COUNTS = {"train": 751, "query": 750}
SYNTHETIC_MARKER = "SYNTHETIC.txt"
SYNTHETIC_NOTE = "these images are synthetic, so scores on them do not predict scores on real data"
NAMING_RULE = NamingRule(
    {directory: subset for subset, directory in SUBSET_DIRECTORIES.items()},
    re.compile(r"(?P<pid>-1|\d{4})_c(?P<camera>\d)s\d_\d{6}_\d{2}(\.jpg)+", re.IGNORECASE),
    "not named like Market-1501's 0002_c1s1_000451_03.jpg",
)


def read_market1501(path: Path, config: DatasetConfig) -> Dataset:
    tree = FileTree(path)
    required_directories = (SUBSET_DIRECTORIES[subset] for subset in ("train", "gallery", "query"))
    root = tree.find_dataset_root(config.spec.title, *required_directories)
    subsets = {
        subset: _read_subset(tree, root, directory)
        for subset, directory in SUBSET_DIRECTORIES.items()
        if directory in tree.list_directories(root)
    }
    is_synthetic = SYNTHETIC_MARKER in tree.list_files(root)
    notes = [SYNTHETIC_NOTE] if is_synthetic else describe_count_differences(config, _collect_counts(subsets))

    subsets["train"] = subsets["train"].select_rows(is_real_identity(subsets["train"].pids))
    if "multi_query" in subsets:  # gt_bbox also contains the training identities, which no query pools.
        has_query = np.isin(subsets["multi_query"].pids, subsets["query"].pids)
        subsets["multi_query"] = subsets["multi_query"].select_rows(has_query)
    return Dataset(config, tree, subsets, notes)


def _read_subset(tree: FileTree, root: str, directory_name: str) -> ImageSet:
    directory = posixpath.join(root, directory_name)
    labels = label_images(tree.list_images(directory, (".jpg",)), NAMING_RULE, root, tree.format_path)
    if not labels:
        raise MscanError(f"{tree.format_path(directory)} contains no .jpg images")
    names, pids, cameras, _ = zip(*labels, strict=True)
    return ImageSet(list(names), np.array(pids, np.int64), np.array(cameras, np.int64))


def _collect_counts(subsets: dict[str, ImageSet]) -> dict[str, tuple[int, int]]:
    counts = {}
    for subset, official_count in OFFICIAL_IMAGE_COUNTS.items():
        image_count = len(subsets[subset].names) if subset in subsets else 0
        counts[f"images in {SUBSET_DIRECTORIES[subset]}"] = image_count, official_count
    for subset, official_count in OFFICIAL_IDENTITY_COUNTS.items():
        identity_count = len(np.unique(subsets[subset].pids))
        counts[f"identities in {SUBSET_DIRECTORIES[subset]}"] = identity_count, official_count
    return counts
