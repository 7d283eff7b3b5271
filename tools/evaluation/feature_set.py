"""Labelled feature vectors, validated for scoring."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from mscan.data_prep.errors import MscanError


@dataclass(frozen=True)
class FeatureSet:
    """The features of N images or tracklets.

    Attributes:
        features: float32 or float64, not normalised, (N, D).
        pids: Identities, (N,).
        cameras: (N,).
    """

    features: np.ndarray
    pids: np.ndarray
    cameras: np.ndarray

    @classmethod
    def from_arrays(
        cls,
        features: ArrayLike,
        pids: ArrayLike,
        cameras: ArrayLike,
        label: str,
        get_row_name: Callable[[int], str | None] = lambda _: None,
    ) -> Self:
        """Convert and validate arrays from a user or from another program.

        Args:
            features: Numbers, (N, D). Each row must be finite and not all zero.
            pids: N integral numbers.
            cameras: N integral numbers.
            label: Names the set in an error message.
            get_row_name: Maps the index of an invalid row to its image name, for the error message.

        Raises:
            MscanError: If an argument violates these conditions.
        """
        matrix = _convert_features(features, label)
        _check_normalisable(matrix, label, get_row_name)
        row_count = len(matrix)
        return cls(
            matrix,
            _convert_integers(pids, row_count, f"{label} pids"),
            _convert_integers(cameras, row_count, f"{label} cameras"),
        )

    def __len__(self) -> int:
        return len(self.pids)

    def select(self, selection: np.ndarray) -> FeatureSet:
        """Return the rows that an index array or a boolean mask selects."""
        return FeatureSet(self.features[selection], self.pids[selection], self.cameras[selection])


def check_feature_lengths(feature_sets: dict[str, FeatureSet]) -> None:
    """Raise ``MscanError`` unless the features of all the named sets have one length."""
    lengths = {name: feature_set.features.shape[1] for name, feature_set in feature_sets.items()}
    if len(set(lengths.values())) > 1:
        listing = ", ".join(f"{name} {length}" for name, length in lengths.items())
        raise MscanError(f"the features differ in length: {listing}")


def _convert_features(features: ArrayLike, label: str) -> np.ndarray:
    matrix = np.asarray(features)
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind not in "biuf":
        raise MscanError(f"{label} features must be a numeric (N, D) matrix; found {matrix.dtype} {matrix.shape}")
    return matrix.astype(np.float64 if matrix.dtype.itemsize > 4 else np.float32, copy=False)


def _check_normalisable(features: np.ndarray, label: str, get_row_name: Callable[[int], str | None]) -> None:
    # The squared norms screen the rows in one pass. They can also overflow or underflow for a valid row.
    with np.errstate(all="ignore"):
        squared_norms = np.einsum("ij,ij->i", features, features)
    for row_index in np.flatnonzero(~np.isfinite(squared_norms) | (squared_norms == 0)).tolist():
        if not np.isfinite(features[row_index]).all():
            cause = "NaN or infinite"
        elif not features[row_index].any():
            cause = "all zero, so they cannot be normalised"
        else:
            continue
        row_name = get_row_name(row_index)
        name_suffix = f" ({row_name})" if row_name else ""
        raise MscanError(f"{label} features of row {row_index}{name_suffix} are {cause}")


def _convert_integers(values: ArrayLike, row_count: int, label: str) -> np.ndarray:
    array = np.asarray(values)
    if array.size != row_count or array.dtype.kind not in "iuf" or not np.all(np.mod(array, 1) == 0):
        raise MscanError(f"{label} must be {row_count:,} integers, one per row; found {array.dtype} {array.shape}")
    return array.astype(np.int64).ravel()
