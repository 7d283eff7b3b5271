"""Reads the images and labels of a prepared store, LMDB or HDF5. docs/files.md describes the format."""

from __future__ import annotations

import io
import json
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

import h5py
import lmdb
import numpy as np

from mscan.prototxt.schema import Datum, Message

SPLITS_FILE = "splits.h5"
MANIFEST_FILE = "manifest.json"
_SCAN_CHUNK_SIZE = 1024
_LMDB_LOCK = threading.Lock()  # LMDB forbids opening a database twice in one process.


def get_lmdb_path(store: Path, subset: str) -> Path:
    return store / f"{subset}_lmdb"


def get_hdf5_path(store: Path, subset: str) -> Path:
    return store / f"{subset}.h5"


def format_record_key(index: int) -> bytes:
    return b"%08d" % index


def _decode_record(record: Message) -> np.ndarray:
    """Return uint8 BGR (3, H, W)."""
    if not record.encoded:
        return np.frombuffer(record.data, np.uint8).reshape(record.channels, record.height, record.width)
    from PIL import Image  # Only `convert_imageset -encoded` writes such records.

    with Image.open(io.BytesIO(record.data)) as image:
        return np.asarray(image.convert("RGB")).transpose(2, 0, 1)[::-1]


class RecordReader:
    """Random access to one subset of a store, such as ``train`` or ``val``.

    Each read reopens the file. That takes microseconds, and keeps LMDB's mapped pages from accumulating in the
    process's resident memory.
    """

    def __init__(self, store: str | Path, subset: str, split: int | None = None) -> None:
        store = Path(store)
        self._split_table = None
        if split is not None:  # A split is a table of (record index, label) rows into the subset "all".
            with h5py.File(store / SPLITS_FILE, "r") as splits_file:
                self._split_table = splits_file[f"{split}/{subset}"][()]
            subset = "all"
        self._is_lmdb = get_lmdb_path(store, subset).is_dir()
        self._path = get_lmdb_path(store, subset) if self._is_lmdb else get_hdf5_path(store, subset)
        if self._is_lmdb:
            self._record_count = self._count_lmdb_records()
        elif self._path.is_file():
            with h5py.File(self._path, "r") as file:
                self._record_count = len(file["label"])
        else:
            raise FileNotFoundError(f"store {store} has no {subset} subset; create it with `mscan prepare`")

    def __len__(self) -> int:
        return self._record_count if self._split_table is None else len(self._split_table)

    def check_count(self, expected_count: int) -> None:
        """Raise ``ValueError`` unless the subset has ``expected_count`` records."""
        if len(self) != expected_count:
            raise ValueError(f"{self._path}: expected {expected_count:,} records, found {len(self):,}")

    def count_classes(self) -> int:
        """Return the largest label plus one. Only a store without a manifest has its records scanned."""
        if self._split_table is not None:
            return int(self._split_table[:, 1].max()) + 1
        manifest_path = self._path.with_name(MANIFEST_FILE)
        label_map = json.loads(manifest_path.read_bytes()).get("label_map") if manifest_path.is_file() else None
        if label_map:
            return len(label_map)
        chunks = np.array_split(np.arange(len(self)), len(self) // _SCAN_CHUNK_SIZE + 1)
        return max(int(self.read_records(indices)[1].max()) for indices in chunks) + 1

    def read_image_shape(self) -> tuple[int, ...]:
        """Return (3, H, W) of the first record."""
        pixels, _ = self.read_records(np.arange(1))
        return tuple(pixels.shape[1:])

    def read_records(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return uint8 BGR images (B, 3, H, W) and int64 labels (B,) for ``indices`` (B,)."""
        record_indices = indices if self._split_table is None else self._split_table[indices, 0]
        read = self._read_lmdb if self._is_lmdb else self._read_hdf5
        images, stored_labels = zip(*read(record_indices.tolist()))
        labels = stored_labels if self._split_table is None else self._split_table[indices, 1]
        return np.stack(images), np.array(labels, np.int64)

    @contextmanager
    def _open_lmdb(self) -> Iterator[lmdb.Environment]:
        with _LMDB_LOCK, lmdb.open(str(self._path), readonly=True, lock=False) as database:
            yield database

    def _count_lmdb_records(self) -> int:
        data_path = self._path / "data.mdb"
        with self._open_lmdb() as database:
            # Reading past the end of a mapped file raises SIGBUS.
            expected_size = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
            if data_path.stat().st_size < expected_size:
                raise ValueError(f"{data_path} is truncated")
            return int(database.stat()["entries"])

    def _read_lmdb(self, indices: list[int]) -> Iterator[tuple[np.ndarray, int]]:
        with self._open_lmdb() as database, database.begin() as transaction:
            cursor = transaction.cursor()
            records = []
            for index in indices:
                key = format_record_key(index)
                # Caffe's convert_imageset appends the file name to the index.
                if not (cursor.set_range(key) and cursor.key().startswith(key)):
                    raise ValueError(f"{self._path} has no key {key.decode()}; create it with `mscan prepare`")
                records.append(Datum.FromString(cursor.value()))
        for record in records:
            yield _decode_record(record), record.label

    def _read_hdf5(self, indices: list[int]) -> Iterator[tuple[np.ndarray, int]]:
        with h5py.File(self._path, "r") as file:
            images, labels = file["data"], file["label"]
            for index in indices:
                yield images[index], labels[index]
