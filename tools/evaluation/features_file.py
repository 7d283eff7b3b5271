"""Reads, validates and writes features files. Any program may write one; docs/files.md specifies the format."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import h5py
import numpy as np

from mscan.data_prep.errors import MscanError
from mscan.data_prep.files import FORMAT_VERSION, check_format_version
from mscan.data_prep.hdf5 import create_hdf5_file
from mscan.tools.evaluation.feature_set import FeatureSet

if TYPE_CHECKING:
    from mscan.tools.runs.models import ModelLocation

GROUP_NAMES = ("query", "gallery", "multi_query", "train")
_MAX_INDEXED_READ_COUNT = 1000  # Above this many rows, reading a whole dataset is faster than an HDF5 selection.


@dataclass(frozen=True, kw_only=True)
class FeaturesAttributes:
    """The root attributes of a features file. The field names are the stored keys; None is an absent attribute."""

    protocol: str
    source: str | None = None
    notes: str | None = None
    model: str | None = None
    architecture: str | None = None
    model_sha256: str | None = None
    engine: str | None = None
    precision: str | None = None
    pooling: str | None = None
    dataset_variant: str | None = None
    dataset_seed: str | None = None

    def is_made_by(self, model_sha256: str) -> bool:
        """Return whether the weights with this digest computed the features. False if no digest is recorded."""
        return self.model_sha256 == model_sha256

    def locate_model(self) -> ModelLocation | None:
        """Return the model that computed the features, or None if it is unrecorded, deleted or retrained."""
        from mscan.tools.runs.models import locate_model  # It loads protobuf, which scoring does not need.

        if not self.model:
            return None
        try:
            location = locate_model(self.model)
        except MscanError:
            return None
        return location if self.is_made_by(location.compute_sha256()) else None


def _decode_string(value: Any) -> str:
    """Convert an HDF5 scalar or one-element array to text. Bytes are decoded as file names are."""
    scalar = value.item() if isinstance(value, np.ndarray) else value
    return os.fsdecode(scalar) if isinstance(scalar, bytes) else str(scalar)


class FeaturesFile:
    """A features file that is open for reading, as a context manager. Each dataset is validated when it is read.

    Raises:
        MscanError: From the constructor and every ``read_`` method, with the path and the cause.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_dir():
            raise MscanError(f"{path} is a directory; expected a features file")
        if not path.is_file():
            raise MscanError(f"{path} does not exist")
        try:
            self._file = h5py.File(path, "r")
        except OSError as error:
            with path.open("rb") as file:
                if file.read(6) == b"MATLAB":
                    raise MscanError(f"{path} is a MATLAB file; pass its arrays to mscan.tools.api.score") from error
            raise MscanError(f"{path} is truncated, or is not an HDF5 features file") from error
        try:
            self.attributes = self._read_attributes()
        except MscanError:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._file.close()

    def __contains__(self, name: str) -> bool:
        return name in self._file

    def _read_attributes(self) -> FeaturesAttributes:
        stored_values = self._file.attrs
        check_format_version(self.path, np.ravel(stored_values.get("format_version", 1))[0])
        values = {
            field.name: _decode_string(stored_values[field.name])
            for field in fields(FeaturesAttributes)
            if field.name in stored_values and np.size(stored_values[field.name]) == 1
        }
        if "protocol" not in values:
            raise MscanError(f"{self.path} is not a features file: it lacks the root attribute 'protocol'")
        return FeaturesAttributes(**values)

    def _get_dataset(self, name: str) -> h5py.Dataset:
        dataset = self._file.get(name)
        if not isinstance(dataset, h5py.Dataset):
            raise MscanError(f"{self.path} has no {name}")
        return dataset

    def read_array(self, name: str, selection: Any = ()) -> np.ndarray:
        """Read a dataset such as ``gallery/pids`` as it is stored, or the part that an h5py index selects."""
        try:
            return np.asarray(self._get_dataset(name)[selection])
        except OSError as error:
            raise MscanError(f"{self.path}: {name} cannot be read ({error})") from error

    def get_row_count(self, group: str) -> int:
        return int(self._get_dataset(f"{group}/pids").size)

    def read_feature_set(self, group: str) -> FeatureSet:
        """Read the features, pids and cameras of a group."""
        return FeatureSet.from_arrays(
            self.read_array(f"{group}/features"),
            self.read_array(f"{group}/pids"),
            self.read_array(f"{group}/cameras"),
            f"{self.path}: {group}",
            partial(self._find_row_name, group),
        )

    def _find_row_name(self, group: str, row_index: int) -> str | None:
        try:
            return self.read_names(group, [row_index])[0]
        except MscanError, IndexError:
            return None

    def read_names(self, group: str, row_indices: Sequence[int] | np.ndarray | None = None) -> list[str]:
        """Read the image names of a group: all, or those at ``row_indices``, which may repeat and be unsorted."""
        name = f"{group}/names"
        shape, row_count = self._get_dataset(name).shape, self.get_row_count(group)
        if shape not in ((row_count,), (row_count, 1)):
            raise MscanError(f"{self.path}: {name} must be {row_count:,} strings, one per row; found shape {shape}")
        if row_indices is None:
            names = self.read_array(name)
        elif 0 < len(row_indices) <= _MAX_INDEXED_READ_COUNT:
            unique_indices, inverse = np.unique(row_indices, return_inverse=True)
            names = self.read_array(name, unique_indices)[inverse]
        else:
            names = self.read_array(name)[np.asarray(row_indices, int)]
        return [_decode_string(value) for value in names.ravel().tolist()]

    def read_thetas(self, group: str) -> np.ndarray | None:
        """Read each part's (s_x, t_x, s_y, t_y), as (N, parts, 4). None if the model has no latent parts."""
        name = f"{group}/thetas"
        if name not in self:
            return None
        thetas, row_count = self.read_array(name), self.get_row_count(group)
        if thetas.ndim != 3 or thetas.shape[::2] != (row_count, 4) or thetas.dtype.kind not in "iuf":
            raise MscanError(
                f"{self.path}: {name} must be numbers of shape ({row_count}, parts, 4); "
                f"found {thetas.dtype} {thetas.shape}"
            )
        if not np.isfinite(thetas).all():
            raise MscanError(f"{self.path}: {name} contains NaN or infinite values")
        return thetas

    def read_splits(self) -> np.ndarray | None:
        """Read the test identities of each split, as (splits, identities). None if the file has no splits."""
        if "splits" not in self:
            return None
        splits = np.atleast_2d(self.read_array("splits"))
        if splits.ndim != 2 or not splits.size or splits.dtype.kind not in "iuf":
            raise MscanError(
                f"{self.path}: splits must be pids of shape (splits, identities); found {splits.dtype} {splits.shape}"
            )
        return splits


def read_attributes(path: Path) -> FeaturesAttributes:
    """Open a features file, and return its validated root attributes."""
    with FeaturesFile(path) as file:
        return file.attributes


class FeaturesWriter:
    """Adds groups to a new features file. ``create_features_file`` yields one."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file

    def add_group(
        self,
        name: str,
        pids: np.ndarray,
        cameras: np.ndarray,
        names: Sequence[str],
        batches: Iterable[tuple[np.ndarray, np.ndarray | None]],
    ) -> None:
        """Write a group of N rows, with one batch in memory at a time.

        Args:
            name: One of ``GROUP_NAMES``.
            pids: (N,).
            cameras: (N,).
            names: The N image names, relative to the source.
            batches: Features (n, D) and thetas (n, parts, 4) in row order. Thetas that are None or empty are omitted.
        """
        group, row_count = self._file.create_group(name), len(pids)
        encoded_names = np.array([os.fsencode(image_name) for image_name in names], bytes)
        group["names"] = encoded_names.astype(h5py.string_dtype("utf-8", encoded_names.itemsize))
        group["pids"] = pids
        group["cameras"] = cameras
        written_count = 0
        for features, thetas in batches:
            arrays = {"features": features}
            if thetas is not None and thetas.size:
                arrays["thetas"] = thetas
            for dataset_name, values in arrays.items():
                dataset = group.require_dataset(dataset_name, (row_count, *values.shape[1:]), np.float32)
                dataset[written_count : written_count + len(features)] = values
            written_count += len(features)
        if written_count != row_count:
            raise ValueError(f"group {name} has {row_count:,} pids, but batches has {written_count:,} rows")

    def copy_rows(self, source_group: str, target_group: str, row_indices: np.ndarray) -> None:
        """Write a group that consists of rows of another, as MARS's queries are tracklets of its gallery."""
        for name, dataset in self._file[source_group].items():
            self._file.create_dataset(f"{target_group}/{name}", data=dataset[()][row_indices], dtype=dataset.dtype)

    def add_splits(self, splits: np.ndarray) -> None:
        """Write the test identities of each split, (splits, identities)."""
        self._file["splits"] = splits


@contextmanager
def create_features_file(path: Path, attributes: FeaturesAttributes) -> Iterator[FeaturesWriter]:
    """Create a features file at ``path``, which is not atomic: pass a temporary path, and rename it afterwards."""
    with create_hdf5_file(path) as file:
        file.attrs["format_version"] = FORMAT_VERSION
        for name, value in asdict(attributes).items():
            if value is not None:
                file.attrs.create(name, os.fsencode(value), dtype=h5py.string_dtype())
        yield FeaturesWriter(file)
