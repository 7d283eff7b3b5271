"""MARS (Zheng et al., ECCV 2016): frames in ``bbox_train/`` and ``bbox_test/``, and the official ``info/`` tables."""

import posixpath
import re
from pathlib import Path

import numpy as np

from mscan.data_prep.dataset import JUNK, Dataset, ImageSet, describe_count_differences
from mscan.data_prep.errors import MscanError
from mscan.data_prep.file_tree import FileTree
from mscan.data_prep.matlab import read_variables
from mscan.data_prep.specs import DatasetConfig

_FRAME_PATTERN = re.compile(r"(?P<pid>00-1|\d{4})C(?P<camera>\d)T\d{4}F\d{3,}\.jpg", re.IGNORECASE)


def read_mars(path: Path, config: DatasetConfig) -> Dataset:
    """Read the tracklets. As in the official program, the gallery is every test tracklet, the queries included."""
    tree = FileTree(path)
    root = tree.find_dataset_root(config.spec.title, *config.spec.marker_directories, "info")
    train = _read_tracklets(tree, root, "train")
    test = _read_tracklets(tree, root, "test")

    query_table_name = posixpath.join(root, "info/query_IDX.mat")
    query_indices = _read_table(tree, query_table_name, "query_IDX").ravel() - 1
    if not len(query_indices) or query_indices.min() < 0 or query_indices.max() >= len(test.pids):
        raise MscanError(f"{tree.format_path(query_table_name)}: expected rows from 1 to {len(test.pids):,}")
    counts = {
        "training identities": (len(np.unique(train.pids)), 625),
        "queries": (len(query_indices), 1_980),
        "train frames": (len(train.names), 509_914),
        "train tracklets": (len(train.pids), 8_298),
        "test frames": (len(test.names), 681_089),
        "test tracklets": (len(test.pids), 12_180),
    }
    notes = describe_count_differences(config, counts)
    return Dataset(config, tree, {"train": train, "gallery": test}, notes, query_indices=query_indices)


def _read_table(tree: FileTree, name: str, variable_name: str) -> np.ndarray:
    with tree.open_file(name) as file:
        (table,) = read_variables(file, tree.format_path(name), variable_name)
    return table.astype(np.int64)


def _read_tracklets(tree: FileTree, root: str, subset: str) -> ImageSet:
    """A table row is (first frame, last frame, pid, camera). Frames are 1-based indices into the name list."""
    list_name = posixpath.join(root, f"info/{subset}_name.txt")
    table_name = posixpath.join(root, f"info/tracks_{subset}_info.mat")
    table = _read_table(tree, table_name, f"track_{subset}_info")
    with tree.open_file(list_name) as file:
        frame_names = file.read().decode("utf-8-sig", "replace").split()
    _check_frame_ranges(table, len(frame_names), tree.format_path(table_name))
    for first_frame, last_frame, pid, camera in table.tolist():
        for frame in (first_frame, last_frame):
            _check_frame_name(frame_names[frame - 1], pid, camera, tree.format_path(list_name))

    first_frames, last_frames, pids, cameras = table.T
    directory = posixpath.join(root, f"bbox_{subset}")
    names = [f"{directory}/{name[:4]}/{name}" for name in frame_names]
    return ImageSet(names, pids, cameras, last_frames - first_frames + 1)


def _check_frame_ranges(table: np.ndarray, frame_count: int, table_path: str) -> None:
    if table.shape[1:] != (4,) or not len(table):
        raise MscanError(f"{table_path}: expected rows of 4 numbers; found shape {table.shape}")
    first_frames, last_frames = table[:, 0], table[:, 1]
    are_consecutive = (last_frames >= first_frames).all() and (first_frames[1:] == last_frames[:-1] + 1).all()
    if not are_consecutive or first_frames[0] != 1 or last_frames[-1] != frame_count:
        expected = f"consecutive tracklets that cover the {frame_count:,} frames of the name list"
        raise MscanError(f"{table_path}: expected {expected}; found frames {first_frames[0]} to {last_frames[-1]:,}")


def _check_frame_name(name: str, pid: int, camera: int, list_path: str) -> None:
    if match := _FRAME_PATTERN.fullmatch(name):
        named_pid = JUNK if match["pid"] == "00-1" else int(match["pid"])
        if (named_pid, int(match["camera"])) == (pid, camera):
            return
    expected = f"a name like 0001C1T0001F001.jpg, of identity {pid} and camera {camera}"
    raise MscanError(f"{list_path}: expected {expected}; found {name[:60]!r}")
