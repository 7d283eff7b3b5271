"""HDF5 files whose write errors, such as a full disk, are a plain ``OSError``.

HDF5's own driver can crash on a write error. With a Python file object, h5py calls further methods while the
exception is pending, which ends in ``SystemError``. So the error is hidden from HDF5, and raised afterwards.
"""

import io
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py


class _DeferredErrorFile(io.FileIO):
    """A file that stores its first write error, and discards all later writes."""

    error: OSError | None = None

    def write(self, data: Buffer, /) -> int:
        remaining = memoryview(data).cast("B")
        byte_count = len(remaining)
        try:
            while remaining and self.error is None:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error.with_traceback(None)  # The traceback would keep HDF5's buffer referenced.
        return byte_count

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0


class OutputFile(h5py.File):
    """A new HDF5 file. A long writer calls ``check_writes`` to stop early."""

    def __init__(self, raw_file: _DeferredErrorFile) -> None:
        super().__init__(raw_file, "w")
        self._raw_file = raw_file

    def check_writes(self) -> None:
        """Raise the ``OSError`` of the first write that failed, if any did."""
        if self._raw_file.error is not None:
            raise self._raw_file.error


@contextmanager
def create_hdf5_file(path: Path) -> Iterator[OutputFile]:
    """Yield a new HDF5 file at ``path``. A write error is raised on leaving the block, in place of any other."""
    with _DeferredErrorFile(path, "w+") as raw_file:
        file = OutputFile(raw_file)
        try:
            with file:
                yield file
        finally:
            file.check_writes()
