"""A user's dataset: a directory for each identity, or Market-style file names, with or without a split."""

import hashlib
import posixpath
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from mscan.data_prep.dataset import Dataset, ImageSet, compute_names_digest, is_real_identity
from mscan.data_prep.errors import MscanError
from mscan.data_prep.file_tree import FileTree, format_entries
from mscan.data_prep.labelling import ImageLabel, NamingRule, label_images
from mscan.data_prep.specs import DatasetConfig

SPLIT_NAMING_RULE = NamingRule(
    {
        "train": "train",
        "bounding_box_train": "train",
        "query": "query",
        "gallery": "gallery",
        "bounding_box_test": "gallery",
    },
    re.compile(r"(?P<pid>-1|\d{1,9})_c(?P<camera>\d{1,6}).*", re.IGNORECASE | re.DOTALL),
    "neither in an identity subdirectory nor named like 0002_c1_000451.jpg",
)
UNSPLIT_NAMING_RULE = replace(SPLIT_NAMING_RULE, subset_by_directory={})
_MIN_SPLIT_IDENTITY_COUNT = 4


def read_user_dataset(path: Path, config: DatasetConfig) -> Dataset:
    tree = FileTree(path)
    root = _skip_enclosing_directories(tree)
    subset_directories = _find_subset_directories(tree, root)
    names = []
    for directory in subset_directories.values() or [root]:
        directory_images = list(tree.walk_images(directory))
        if not directory_images:
            raise MscanError(f"{tree.format_path(directory)} contains no images")
        names += directory_images
    rule = SPLIT_NAMING_RULE if subset_directories else UNSPLIT_NAMING_RULE
    labels = label_images(names, rule, root, tree.format_path)

    directory_names = sorted({label.identity for label in labels if isinstance(label.identity, str)})
    identity_names = dict(enumerate(directory_names, 1))
    pid_by_name: dict[str | int, int] = {name: pid for pid, name in identity_names.items()}
    pids = [pid_by_name.get(label.identity, label.identity) for label in labels]
    all_images = ImageSet(names, np.array(pids), np.array(_assign_cameras(tree, labels)))

    if subset_directories:
        image_subsets = np.array([label.subset for label in labels])
        subsets = {subset: all_images.select_rows(image_subsets == subset) for subset in subset_directories}
        if "train" in subsets:
            subsets["train"] = subsets["train"].select_rows(is_real_identity(subsets["train"].pids))
    else:
        subsets = _draw_split(all_images, config.seed, path)
    listing = compute_names_digest(name.removeprefix(root).lstrip("/") for name in names)
    return Dataset(
        replace(config, listing=listing),
        tree,
        subsets,
        _describe_overlap(subsets),
        identity_names=identity_names,
        has_random_split=not subset_directories,
    )


def _skip_enclosing_directories(tree: FileTree) -> str:
    """Descend while a directory contains one subdirectory and no image."""
    directory = ""
    while len(children := tree.list_directories(directory)) == 1 and not tree.list_images(directory):
        directory = posixpath.join(directory, children[0])
    return directory


def _find_subset_directories(tree: FileTree, root: str) -> dict[str, str]:
    """Return the directory of each subset; empty if the user gave no split."""
    children = tree.list_directories(root)
    directories = {
        subset: posixpath.join(root, name)
        for name in children
        if (subset := SPLIT_NAMING_RULE.subset_by_directory.get(name.lower()))
    }
    if directories and not {"query", "gallery"} <= set(directories):
        expected = "train/, query/ and gallery/, or none of them"
        actual = format_entries([f"{name}/" for name in children])
        raise MscanError(f"{tree.format_path(root)}: expected {expected}; found {actual}")
    return directories


def _assign_cameras(tree: FileTree, labels: list[ImageLabel]) -> list[int]:
    """Return the cameras in the file names, or else one camera number for each distinct file content.

    In the second case any other image of an identity is a match, and a copy of the query is junk.
    """
    cameras = [label.camera for label in labels if label.camera is not None]
    if len(cameras) == len(labels) and len(set(cameras)) > 1:
        return cameras
    camera_by_digest: dict[bytes, int] = {}
    cameras = []
    for label in labels:
        with tree.open_file(label.name) as file:
            digest = hashlib.sha256(file.read()).digest()
        cameras.append(camera_by_digest.setdefault(digest, len(camera_by_digest) + 1))
    return cameras


def _draw_split(images: ImageSet, seed: int, path: Path) -> dict[str, ImageSet]:
    """Test on half of the identities that have two cameras, with a quarter of each one's images as queries."""
    rng = np.random.RandomState(seed)
    order = rng.permutation(len(images.pids))
    order = order[np.argsort(images.pids[order], kind="stable")]
    identity_starts = np.flatnonzero(np.diff(images.pids[order])) + 1
    is_real = is_real_identity(images.pids)
    testable_identities = [
        indices
        for indices in np.split(order, identity_starts)
        if is_real[indices[0]] and len(set(images.cameras[indices])) > 1
    ]
    if len(testable_identities) < _MIN_SPLIT_IDENTITY_COUNT:
        raise MscanError(
            f"{path}: a split needs at least {_MIN_SPLIT_IDENTITY_COUNT} identities with two different images each, "
            f"from two cameras if cameras are named; found {len(testable_identities)}"
        )

    image_subsets = np.where(is_real, "train", "gallery")
    for identity_index in rng.permutation(len(testable_identities))[: len(testable_identities) // 2]:
        indices = testable_identities[identity_index]
        query_count = max(1, len(indices) // 4)
        gallery_cameras = set(images.cameras[indices[query_count:]])
        image_subsets[indices] = "gallery"
        for index in indices[:query_count]:
            if gallery_cameras - {images.cameras[index]}:  # A query needs a match from another camera.
                image_subsets[index] = "query"
    return {subset: images.select_rows(image_subsets == subset) for subset in ("train", "query", "gallery")}


def _describe_overlap(subsets: dict[str, ImageSet]) -> list[str]:
    if "train" not in subsets:
        return []
    shared_count = len(np.intersect1d(subsets["train"].pids, subsets["query"].pids))
    note = f"{shared_count} identities are in both train/ and query/, which inflates the scores of a model trained here"
    return [note] if shared_count else []
