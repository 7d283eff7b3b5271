"""Writes a stream of images and labels as LMDB or HDF5, in constant memory."""

import errno
import math
from collections.abc import Iterable
from pathlib import Path

import lmdb
import numpy as np

from mscan.data_prep.hdf5 import create_hdf5_file
from mscan.layers.records import format_record_key
from mscan.prototxt.schema import Datum

type Chunks = Iterable[tuple[np.ndarray, np.ndarray]]  # uint8 BGR (n, 3, H, W) and labels (n,)
type Shape = tuple[int, int, int, int]  # (N, 3, H, W) of all chunks together

_LMDB_RECORD_OVERHEAD_BYTES = 9_280  # an upper bound on a record's key, header and padding to whole pages


def write_hdf5(path: Path, shape: Shape, chunks: Chunks) -> None:
    with create_hdf5_file(path) as file:
        pixel_dataset = file.create_dataset("data", shape, np.uint8)
        label_dataset = file.create_dataset("label", shape[:1], np.int32)
        start_index = 0
        for pixels, labels in chunks:
            end_index = start_index + len(labels)
            pixel_dataset[start_index:end_index] = pixels
            label_dataset[start_index:end_index] = labels
            file.check_writes()
            start_index = end_index


def write_lmdb(path: Path, shape: Shape, chunks: Chunks) -> None:
    """Write Caffe ``Datum`` records, as ``convert_imageset`` does."""
    image_count, channels, height, width = shape
    map_size = math.prod(shape) + image_count * _LMDB_RECORD_OVERHEAD_BYTES + 2**24
    index = 0
    try:
        with lmdb.open(str(path), map_size=map_size, sync=False, lock=False) as database:
            for pixels, labels in chunks:
                with database.begin(write=True) as transaction:
                    for image, label in zip(pixels, labels.tolist(), strict=True):
                        record = Datum(channels=channels, height=height, width=width, data=image.tobytes(), label=label)
                        transaction.put(format_record_key(index), record.SerializeToString(), append=True)
                        index += 1
    except lmdb.Error as error:  # LMDB reports a short write to a full disk as an input/output error.
        raise OSError(errno.ENOSPC, str(error)) from error
