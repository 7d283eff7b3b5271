"""What every reader returns: labelled subsets of images, and the source to load them from."""

import hashlib
import os
import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from mscan.data_prep.errors import MscanError
from mscan.data_prep.specs import DatasetConfig

JUNK = -1  # The pid of images that count neither as a match nor as a mismatch.


def is_real_identity(pids: np.ndarray) -> np.ndarray:
    """Return the mask that excludes junk (pid -1) and distractors (pid 0)."""
    return pids > 0


def compute_split_mask(pids: np.ndarray, test_identities: np.ndarray, subset: str) -> np.ndarray:
    """Return the rows of ``subset`` in a split: ``train`` excludes the test identities, all others keep only them."""
    return np.isin(pids, test_identities, invert=subset == "train")


def compute_names_digest(names: Iterable[str], separator: str = "\n") -> str:
    """Return the SHA-256 of a sequence of file names, in hexadecimal."""
    return hashlib.sha256(os.fsencode(separator.join(names))).hexdigest()


class ImageSource(Protocol):
    def load_image(self, name: str) -> np.ndarray:
        """Return the image as uint8 RGB (H, W, 3)."""

    def get_change_time(self, name: str) -> float:
        """Return the ``st_ctime`` of the file that contains the image."""


@dataclass(frozen=True)
class ImageSet:
    """Rows with an identity and a camera. A row is one image, or a tracklet of ``lengths[row]`` images."""

    names: list[str]
    pids: np.ndarray
    cameras: np.ndarray
    lengths: np.ndarray | None = None

    @classmethod
    def from_records(cls, records: Sequence[tuple[str, int, int]]) -> ImageSet:
        """Build a set of single images from (name, pid, camera) records."""
        names = [name for name, _, _ in records]
        pids = np.array([pid for _, pid, _ in records], np.int64)
        cameras = np.array([camera for _, _, camera in records], np.int64)
        return cls(names, pids, cameras)

    def get_row_lengths(self) -> np.ndarray:
        return np.ones(len(self.pids), np.int64) if self.lengths is None else self.lengths

    def get_row_names(self) -> list[str]:
        """Return the name of each row's first image."""
        lengths = self.get_row_lengths()
        start_indices = np.cumsum(lengths) - lengths
        return [self.names[index] for index in start_indices]

    def expand_tracklets(self) -> ImageSet:
        """Return a set with one row for each image."""
        lengths = self.get_row_lengths()
        return ImageSet(self.names, self.pids.repeat(lengths), self.cameras.repeat(lengths))

    def select_rows(self, mask_or_indices: np.ndarray) -> ImageSet:
        """Return some rows of a set of single images."""
        indices = np.arange(len(self.names))[mask_or_indices]
        return ImageSet([self.names[index] for index in indices], self.pids[indices], self.cameras[indices])


@dataclass(frozen=True)
class Dataset:
    """``subsets`` has the keys ``train``, ``query``, ``gallery`` and ``multi_query``, where the dataset has them."""

    config: DatasetConfig
    source: ImageSource
    subsets: dict[str, ImageSet]
    notes: list[str] = field(default_factory=list)  # warnings, such as counts that differ from the official release
    splits: np.ndarray | None = None  # (splits, identities): the test identities of each split
    query_indices: np.ndarray | None = None  # the gallery rows that are the queries, if there is no ``query`` subset
    identity_names: dict[int, str] = field(default_factory=dict)  # by pid, for identities named by a directory
    has_random_split: bool = False  # A user's dataset was split by seed, so the split depends on all its files.

    def get_identity_name(self, pid: int) -> str | int:
        return self.identity_names.get(pid, pid)

    def get_training_images(self) -> ImageSet:
        """Return the ``train`` subset with one row for each image."""
        if "train" not in self.subsets:
            raise MscanError("the dataset has query/ and gallery/, but no train/ to prepare")
        return self.subsets["train"].expand_tracklets()

    def select_split(self, split: int) -> Dataset:
        """Return the dataset reduced to one split, numbered from 1."""
        if self.splits is None or not 1 <= split <= len(self.splits):
            split_count = "none" if self.splits is None else len(self.splits)
            raise MscanError(f"the {self.config.name} dataset has no split {split}; it has {split_count}")
        test_identities = self.splits[split - 1]
        subsets = {
            subset: images.select_rows(compute_split_mask(images.pids, test_identities, subset))
            for subset, images in self.subsets.items()
        }
        return replace(self, subsets=subsets, splits=test_identities[np.newaxis])

    def compute_digest(self) -> str:
        """Return a digest of the images' base names, which ignores enclosing directories and letter case."""
        names = (name for images in self.subsets.values() for name in images.names)
        return compute_names_digest((posixpath.basename(name).lower() for name in names), separator="")


def describe_count_differences(config: DatasetConfig, counts: dict[str, tuple[int, int]]) -> list[str]:
    """Return a note for each (actual, official) pair in ``counts`` that differs."""
    return [
        f"{quantity}: {actual_count:,} here, {official_count:,} in the official {config.spec.title}"
        for quantity, (actual_count, official_count) in counts.items()
        if actual_count != official_count
    ]
