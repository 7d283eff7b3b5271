"""Opens a prepared store: a dataset's training images, resized and labelled. docs/files.md describes the format."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import h5py
import lmdb
import numpy as np

from mscan.data_prep.errors import MscanError
from mscan.data_prep.json_files import read_json
from mscan.data_prep.specs import DatasetConfig
from mscan.layers.records import MANIFEST_FILE, RecordReader
from mscan.prototxt.recipe import StoreInfo

HOLDOUT_SUBSET = "holdout"
HOLDOUT_LABELS_FILE = "holdout_labels.h5"


@dataclass(frozen=True, kw_only=True)
class _Partition:
    """The manifest's keys that describe a store without splits, or one split."""

    counts: dict[str, int]
    label_map: list[int | str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class _Manifest(_Partition):
    dataset: DatasetConfig
    fingerprint: str
    splits: list[_Partition] = field(default_factory=list)
    holdout_identities: list[int | str] = field(default_factory=list)


@dataclass(frozen=True)
class Holdout:
    """The images of the identities that are excluded from training, with their int64 pids and cameras (N,)."""

    pids: np.ndarray
    cameras: np.ndarray
    _reader: RecordReader

    def __len__(self) -> int:
        return len(self.pids)

    def read_pixels(self, indices: np.ndarray) -> np.ndarray:
        """Return uint8 BGR (n, 3, H, W) for ``indices`` (n,)."""
        pixels, _ = self._reader.read_records(np.asarray(indices))
        return pixels


@dataclass(frozen=True)
class Store:
    """One split of a prepared store."""

    info: StoreInfo
    dataset_config: DatasetConfig
    fingerprint: str  # of pixels, labels and order; the same for LMDB and HDF5
    identity_names: tuple[str, ...]  # of a user's dataset: the identities that are trained on
    image_size: tuple[int, int]  # (height, width)
    split_count: int
    holdout_identity_count: int
    holdout_image_count: int

    def open_holdout(self) -> Holdout:
        """Open the held-out identities of a store whose ``holdout_image_count`` is not 0."""
        path = Path(self.info.path)
        with _report_damage(path):
            reader = RecordReader(path, HOLDOUT_SUBSET)
            reader.check_count(self.holdout_image_count)
            with h5py.File(path / HOLDOUT_LABELS_FILE, "r") as file:
                pids, cameras = file["pids"][()], file["cameras"][()]
            if not pids.shape == cameras.shape == (len(reader),):
                raise ValueError(f"{HOLDOUT_LABELS_FILE}: expected {len(reader):,} pids and cameras")
        return Holdout(pids, cameras, reader)


def is_store(path: Path) -> bool:
    return (path / MANIFEST_FILE).is_file()


def open_store(path: Path, split: int | None = None) -> Store:
    """Validate a store before an engine starts on it. ``split`` defaults to 1 if the store has splits."""
    if not is_store(path):
        cause = f"is not a prepared store (it has no {MANIFEST_FILE})" if path.exists() else "does not exist"
        raise MscanError(f"{path} {cause}; create it with `mscan prepare`")
    manifest = read_json(path / MANIFEST_FILE, _Manifest)
    if split is not None and not 1 <= split <= len(manifest.splits):
        raise MscanError(f"{path} has no split {split}; it has {len(manifest.splits) or 'none'}")
    if split is None and manifest.splits:
        split = 1
    partition = manifest.splits[split - 1] if split else manifest

    with _report_damage(path):
        if not partition.label_map or not {"train", "val"} <= set(partition.counts):
            raise ValueError(f"{MANIFEST_FILE}: expected label_map, and the counts of train and val")
        train_reader = RecordReader(path, "train", split)
        train_reader.check_count(partition.counts["train"])
        if partition.counts["val"]:
            RecordReader(path, "val", split).check_count(partition.counts["val"])
        _, height, width = train_reader.read_image_shape()

    store = Store(
        info=StoreInfo(str(path.resolve()), len(partition.label_map), partition.counts["val"], split),
        dataset_config=manifest.dataset,
        fingerprint=manifest.fingerprint,
        identity_names=tuple(map(str, partition.label_map)) if manifest.dataset.spec.is_user_defined else (),
        image_size=(height, width),
        split_count=len(manifest.splits),
        holdout_identity_count=len(manifest.holdout_identities),
        holdout_image_count=manifest.counts.get(HOLDOUT_SUBSET, 0),
    )
    if store.holdout_image_count:
        store.open_holdout()
    return store


@contextmanager
def _report_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, lmdb.Error) as error:
        raise MscanError(f"{path} is damaged ({error}); prepare it again") from error
