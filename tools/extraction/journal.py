"""The rows extracted so far, in a hidden file beside the output, from which an interrupted extraction resumes."""

import os
import time
from pathlib import Path
from typing import Self

import numpy as np

_MIN_RUNTIME_TO_KEEP_SECONDS = 30
_DTYPE = np.dtype("<f4")


class Journal:
    """A context manager. Create it while holding the lock of the output.

    The file is deleted when the block succeeds, and when a new extraction fails within its first 30 seconds.
    """

    def __init__(self, output_path: Path, key: str, row_length: int) -> None:
        """``key`` is a digest of everything that determines the rows, so another job's journal is never read."""
        self._path = output_path.with_name(f".{output_path.name}.{key[:16]}.partial")
        self._row_length = row_length
        self._row_size = row_length * _DTYPE.itemsize
        self._file = self._path.open("a+b", buffering=0)
        file_status = os.fstat(self._file.fileno())
        self.modification_time = file_status.st_mtime
        self.truncate_rows(file_status.st_size // self._row_size)  # Drop a partly written row.
        self._keep_after_time = time.monotonic() + (0 if self.row_count else _MIN_RUNTIME_TO_KEEP_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, exception: BaseException | None, traceback: object) -> None:
        self._file.close()
        is_resumable = exception is not None and self.row_count > 0
        is_worth_resuming = isinstance(exception, KeyboardInterrupt) or time.monotonic() > self._keep_after_time
        if not (is_resumable and is_worth_resuming):
            self._path.unlink(missing_ok=True)

    def truncate_rows(self, row_count: int) -> None:
        self._file.truncate(row_count * self._row_size)
        self.row_count = row_count

    def append_rows(self, rows: np.ndarray) -> None:
        remaining = rows.astype(_DTYPE).tobytes()
        while remaining:  # An unbuffered write may be partial.
            remaining = remaining[self._file.write(remaining) :]
        self.row_count += len(rows)

    def read_rows(self, start_index: int, row_count: int) -> np.ndarray:
        values = np.fromfile(self._path, _DTYPE, row_count * self._row_length, offset=start_index * self._row_size)
        return values.reshape(row_count, self._row_length)
