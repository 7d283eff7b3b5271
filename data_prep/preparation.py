"""Writes a prepared store. docs/files.md describes the format."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from mscan.data_prep import files
from mscan.data_prep.dataset import Dataset, compute_split_mask
from mscan.data_prep.errors import MscanError
from mscan.data_prep.hdf5 import create_hdf5_file
from mscan.data_prep.images import load_pixels
from mscan.data_prep.json_files import write_json
from mscan.data_prep.parallel import get_cpu_count, map_in_threads
from mscan.data_prep.partitions import Partition, partition_images, select_holdout_identities
from mscan.data_prep.store import HOLDOUT_LABELS_FILE, HOLDOUT_SUBSET, is_store
from mscan.data_prep.writers import Chunks, write_hdf5, write_lmdb
from mscan.layers.records import MANIFEST_FILE, SPLITS_FILE, get_hdf5_path, get_lmdb_path
from mscan.prototxt.recipe import INPUT_HEIGHT, INPUT_WIDTH

_CHUNK_IMAGE_COUNT = 128
_MAX_THREAD_COUNT = 4


def write_store(
    dataset: Dataset,
    output_path: Path,
    *,
    store_format: str = "lmdb",
    overwrite: bool = False,
    inputs: Sequence[Path] = (),
    holdout_identity_count: int = 0,
    image_size: tuple[int, int] = (INPUT_HEIGHT, INPUT_WIDTH),
    on_progress: Callable[[int], None] | None = None,
) -> None:
    """Write the training images of ``dataset`` to the directory ``output_path``.

    Args:
        dataset: The dataset. Its seed determines the order, the validation images and the held-out identities.
        output_path: A missing or empty directory, or with ``overwrite`` an existing store.
        store_format: "lmdb" or "hdf5".
        overwrite: Whether an existing store may be replaced.
        inputs: Paths that must not be replaced, such as the dataset's.
        holdout_identity_count: The number of identities to write to the ``holdout`` subset and not train on.
        image_size: (height, width) of the stored images.
        on_progress: Called with the number of images after each chunk is written.
    """
    if holdout_identity_count and dataset.splits is not None:
        raise MscanError(
            f"--holdout-identities does not apply to {dataset.config.name}: "
            "its splits share one store, so the held-out identities could be a split's test identities"
        )
    with files.create_output(output_path, overwrite, inputs, _check_store_path) as directory:
        directory.mkdir()
        writer = _StoreWriter(dataset, directory, store_format, image_size, on_progress)
        if dataset.splits is None:
            description = writer.write_partition(holdout_identity_count)
        else:
            description = writer.write_splits(dataset.splits)
        header = {"dataset": asdict(dataset.config), "format": store_format, "fingerprint": writer.digest.hexdigest()}
        write_json(directory / MANIFEST_FILE, {**header, "notes": dataset.notes, **description})


def _check_store_path(path: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    if files.is_missing_or_empty(path):
        return
    if not is_store(path):
        raise MscanError(f"--out {path} exists and is not a prepared store; choose another directory")
    files.check_replaceable(path, overwrite, inputs)
    store_names = {MANIFEST_FILE, SPLITS_FILE, HOLDOUT_LABELS_FILE, ".DS_Store", "Thumbs.db"}
    for subset in ("train", "val", "all", HOLDOUT_SUBSET):
        store_names |= {get_lmdb_path(path, subset).name, get_hdf5_path(path, subset).name}
    for entry in sorted(path.iterdir()):
        if entry.name not in store_names:
            raise MscanError(f"{entry} is not part of the store, and --overwrite would delete it")


class _StoreWriter:
    """Writes subsets into ``directory``, and accumulates the fingerprint in ``digest``."""

    def __init__(
        self,
        dataset: Dataset,
        directory: Path,
        store_format: str,
        image_size: tuple[int, int],
        on_progress: Callable[[int], None] | None,
    ) -> None:
        self.digest = hashlib.sha256()
        self._dataset = dataset
        self._images = dataset.get_training_images()
        self._directory = directory
        self._store_format = store_format
        self._image_size = image_size
        self._on_progress = on_progress

    def write_partition(self, holdout_identity_count: int) -> dict[str, Any]:
        """Write ``train``, ``val`` and optionally ``holdout``, and return their keys of the manifest."""
        config, pids = self._dataset.config, self._images.pids
        holdout_pids = np.empty(0, np.int64)
        if holdout_identity_count:
            holdout_pids = np.sort(select_holdout_identities(self._images, holdout_identity_count, config.seed))
        partition = partition_images(pids, compute_split_mask(pids, holdout_pids, "train"), config)
        for subset, table in partition.tables.items():
            self._write_subset(subset, table)
        description = self._describe_partition(partition)
        if holdout_identity_count:
            holdout_indices = np.flatnonzero(compute_split_mask(pids, holdout_pids, HOLDOUT_SUBSET))
            self._write_holdout(holdout_indices)
            description["counts"][HOLDOUT_SUBSET] = len(holdout_indices)
            description["holdout_identities"] = self._get_identity_names(holdout_pids)
        return description

    def write_splits(self, splits: np.ndarray) -> dict[str, Any]:
        """Write every image once to ``all``, and each split's tables. Return their keys of the manifest."""
        config, pids = self._dataset.config, self._images.pids
        descriptions = []
        with create_hdf5_file(self._directory / SPLITS_FILE) as file:
            for split, test_identities in enumerate(splits, 1):
                partition = partition_images(pids, compute_split_mask(pids, test_identities, "train"), config, split)
                for subset, table in partition.tables.items():
                    file[f"{split}/{subset}"] = table.astype(np.int32)
                descriptions.append(self._describe_partition(partition) | {"test_identities": test_identities.tolist()})
        self.digest.update(splits.astype("<i8").tobytes() + b"%d" % config.seed)
        _, labels = np.unique(pids, return_inverse=True)
        self._write_subset("all", np.stack([np.arange(len(pids)), labels], axis=1))
        return {"counts": {"all": len(pids)}, "splits": descriptions}

    def _write_holdout(self, image_indices: np.ndarray) -> None:
        pids, cameras = self._images.pids[image_indices], self._images.cameras[image_indices]
        self._write_subset(HOLDOUT_SUBSET, np.stack([image_indices, pids], axis=1))
        self.digest.update(cameras.astype("<i8").tobytes())
        with create_hdf5_file(self._directory / HOLDOUT_LABELS_FILE) as file:
            file["pids"] = pids
            file["cameras"] = cameras

    def _write_subset(self, subset: str, table: np.ndarray) -> None:
        """Write the images of a table of (image index, label) rows. An empty subset gets no file."""
        if not len(table):
            return
        self.digest.update(table[:, 1].astype("<i8").tobytes())
        shape = (len(table), 3, *self._image_size)
        if self._store_format == "lmdb":
            write_lmdb(get_lmdb_path(self._directory, subset), shape, self._load_chunks(table))
        else:
            write_hdf5(get_hdf5_path(self._directory, subset), shape, self._load_chunks(table))

    def _load_chunks(self, table: np.ndarray) -> Chunks:
        def load_chunk(start_index: int) -> tuple[np.ndarray, np.ndarray]:
            image_indices, labels = table[start_index : start_index + _CHUNK_IMAGE_COUNT].T
            names = [self._images.names[index] for index in image_indices]
            return load_pixels(self._dataset.source, names, self._image_size), labels

        start_indices = range(0, len(table), _CHUNK_IMAGE_COUNT)
        for pixels, labels in map_in_threads(load_chunk, start_indices, min(get_cpu_count(), _MAX_THREAD_COUNT)):
            self.digest.update(pixels.data)
            yield pixels, labels
            if self._on_progress:
                self._on_progress(len(labels))

    def _describe_partition(self, partition: Partition) -> dict[str, Any]:
        counts = {subset: len(table) for subset, table in partition.tables.items()}
        return {"counts": counts, "label_map": self._get_identity_names(partition.identities)}

    def _get_identity_names(self, pids: np.ndarray) -> list[str | int]:
        return [self._dataset.get_identity_name(pid) for pid in pids.tolist()]
