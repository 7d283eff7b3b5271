"""Assigns a dataset's training images to the subsets of a store, and gives them class labels."""

from dataclasses import dataclass

import numpy as np

from mscan.data_prep.dataset import ImageSet
from mscan.data_prep.errors import MscanError
from mscan.data_prep.specs import DatasetConfig

_MIN_CLASS_COUNT = 2


@dataclass(frozen=True)
class Partition:
    identities: np.ndarray  # the pid of each class label
    tables: dict[str, np.ndarray]  # for "train" and "val": (image index, class label) rows


def partition_images(pids: np.ndarray, image_mask: np.ndarray, config: DatasetConfig, split: int = 0) -> Partition:
    """Reserve one random image of each identity for validation (section 4.2), and shuffle the rest.

    The stock ``Data`` layer never shuffles, so the stored order must be random.

    Args:
        pids: (N,) identities of all training images.
        image_mask: (N,) the images to use.
        config: Gives the seed, and how many images an identity needs to give one to validation.
        split: The number of the split, which is part of the seed; 0 if the dataset has none.
    """
    rng = np.random.RandomState([config.seed, split])
    image_indices = rng.permutation(np.flatnonzero(image_mask))
    identities, first_indices, labels, image_counts = np.unique(
        pids[image_indices], return_index=True, return_inverse=True, return_counts=True
    )
    if len(identities) < _MIN_CLASS_COUNT:
        raise MscanError(f"training needs at least {_MIN_CLASS_COUNT} identities; the dataset has {len(identities)}")
    is_validation = np.zeros(len(image_indices), bool)
    is_validation[first_indices[image_counts >= config.spec.min_images_for_validation]] = True
    table = np.stack([image_indices, labels], axis=1)
    return Partition(identities, {"train": table[~is_validation], "val": table[is_validation]})


def select_holdout_identities(images: ImageSet, identity_count: int, seed: int) -> np.ndarray:
    """Return the pids of ``identity_count`` random identities. A larger count extends a smaller one's result."""
    identities = np.unique(images.pids)
    option = f"--holdout-identities {identity_count}"
    if not _MIN_CLASS_COUNT <= identity_count <= len(identities) - _MIN_CLASS_COUNT:
        raise MscanError(
            f"{option} is out of range: the dataset has {len(identities):,} training identities, "
            f"and both training and scoring need at least {_MIN_CLASS_COUNT}"
        )
    holdout_pids = np.random.RandomState(seed).permutation(identities)[:identity_count]
    if all(len(np.unique(images.cameras[images.pids == pid])) < 2 for pid in holdout_pids):
        raise MscanError(
            f"{option} selects no identity with images from two cameras, so no query has a match; "
            "use a larger count or another --seed"
        )
    return holdout_pids
