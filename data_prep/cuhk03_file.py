"""The images and test sets in ``cuhk-03.mat``, a MATLAB v7.3 (HDF5) file."""

from pathlib import Path

import h5py
import numpy as np

from mscan.data_prep.dataset import ImageSet
from mscan.data_prep.errors import MscanError

FILE_NAME = "cuhk-03.mat"
_SLOTS_PER_VIEW = 5


def find_cuhk03_file(path: Path) -> Path | None:
    """Return ``path`` if it is a MAT file, or the file in that directory or in its ``cuhk03_release/``."""
    is_mat_file = path.suffix.lower() == ".mat"
    candidates = [path] if is_mat_file else [path / FILE_NAME, path / "cuhk03_release" / FILE_NAME]
    return next(filter(Path.is_file, candidates), None)


class Cuhk03File:
    """An ``ImageSource`` for one variant. Names are the 767/700 protocol's: ``<pair>_<identity>_<view>_<slot>.png``.

    Attributes:
        images: All images. The camera is the view, 1 or 2; pids count from 1 through all camera pairs.
        first_pids: The first pid of each camera pair, followed by the last pid plus 1.
    """

    def __init__(self, path: Path, variant: str) -> None:
        file_path = find_cuhk03_file(path)
        if file_path is None:
            cause = f"is not CUHK03: expected {FILE_NAME}, unzipped" if path.exists() else "does not exist"
            raise MscanError(f"{path} {cause}")
        self.path = file_path
        self.first_pids = [1]
        self._references: dict[str, h5py.Reference] = {}
        try:
            self._file = h5py.File(file_path, "r")
            self._check_variables(variant)
            self.images = self._index_images(variant)
            self._test_sets = [table.astype(np.int64) for table in self._read_cells("testsets")]
        except (OSError, ValueError, TypeError, AttributeError, KeyError) as error:
            raise MscanError(f"{file_path} is truncated, or is not CUHK03's MATLAB v7.3 file ({error})") from error

    def load_image(self, name: str) -> np.ndarray:
        try:
            image = self._file[self._references[name]][()]
        except (OSError, KeyError) as error:
            raise MscanError(f"{self.path}: the image {name} cannot be read ({error})") from error
        if image.dtype != np.uint8 or len(image) != 3:
            raise MscanError(f"{self.path}: expected {name} as uint8 (3, W, H); found {image.dtype} {image.shape}")
        return np.asarray(image.T)

    def get_change_time(self, name: str) -> float:
        return self.path.stat().st_ctime

    def compute_splits(self) -> np.ndarray:
        """Return the sorted test pids (splits, identities), from 1-based (camera pair, identity in the pair) rows."""
        first_pids = np.array(self.first_pids)
        try:
            pairs, identities = np.array(self._test_sets).transpose(2, 0, 1)
            pair_sizes = np.diff(first_pids)[pairs - 1]
            if pairs.min() < 1 or identities.min() < 1 or (identities > pair_sizes).any():
                raise IndexError("no such identity")
        except (ValueError, IndexError) as error:
            raise MscanError(f"{self.path}: expected testsets of (pair, identity) rows ({error})") from error
        return np.sort(first_pids[pairs - 1] + identities - 1, axis=1)

    def _check_variables(self, variant: str) -> None:
        if not {variant, "testsets"} <= set(self._file):
            actual = ", ".join(name for name in self._file if not name.startswith("#")) or "nothing"
            self._file.close()
            raise MscanError(f"{self.path} is not CUHK03: expected {variant} and testsets; found {actual}")

    def _read_cells(self, variable_name: str) -> list[np.ndarray]:
        """Return the arrays of a cell array, transposed to MATLAB's axis order."""
        return [self._file[reference][()].T for reference in self._file[variable_name][()].ravel()]

    def _index_images(self, variant: str) -> ImageSet:
        records = []
        for pair, references in enumerate(self._read_cells(variant), 1):
            for (identity_index, slot), reference in np.ndenumerate(references):
                if h5py.h5r.dereference(reference, self._file.id).rank != 3:  # An empty slot is a 1-D array.
                    continue
                view = slot // _SLOTS_PER_VIEW + 1
                name = f"{pair}_{identity_index + 1:03}_{view}_{slot + 1:02}.png"
                self._references[name] = reference
                records.append((name, self.first_pids[-1] + identity_index, view))
            self.first_pids.append(self.first_pids[-1] + len(references))
        return ImageSet.from_records(records)
