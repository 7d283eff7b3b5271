"""Outputs that are written completely or not at all. The PyTorch engine imports this module on Python 3.12."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mscan.data_prep.errors import MscanError

FORMAT_VERSION = 1
_TEMPORARY_PREFIX = ".mscan-unfinished-"
_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def check_format_version(path: Path, version: object) -> None:
    if version != FORMAT_VERSION:
        raise MscanError(f"{path} has format version {version}; this mscan reads version {FORMAT_VERSION}")


def is_missing_or_empty(directory: Path) -> bool:
    if directory.is_dir():
        return not any(directory.iterdir())
    return not directory.exists()


def check_output_path(path: Path, overwrite: bool = False, inputs: Sequence[Path] = ()) -> None:
    """Raise ``MscanError`` unless a file may be written at ``path``."""
    if path.is_dir():
        raise MscanError(f"--out {path} is a directory; expected a file path")
    check_replaceable(path, overwrite, inputs)


def check_replaceable(path: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    """Raise ``MscanError`` if ``path`` exists, unless ``overwrite`` is set and none of ``inputs`` would be lost."""
    if not path.exists():
        return
    for input_path in map(Path, inputs):
        if input_path.resolve().is_relative_to(path.resolve()):
            raise MscanError(f"--out {path} would replace the input {input_path}; choose another path")
    if not overwrite:
        raise MscanError(f"{path} exists already; choose another path or pass --overwrite")


@contextmanager
def create_output(
    path: Path,
    overwrite: bool = False,
    inputs: Sequence[Path] = (),
    check_path: Callable[[Path, bool, Sequence[Path]], None] = check_output_path,
) -> Iterator[Path]:
    """Lock the output ``path``, and yield a temporary path that is renamed to it unless the block raises.

    Args:
        path: The file or directory to create.
        overwrite: Whether an existing ``path`` may be replaced.
        inputs: Paths that the job reads, which are never replaced.
        check_path: Called with the three arguments above, before the block and again before the rename.
    """
    check_path(path, overwrite, inputs)
    with report_write_errors(path), _lock_output(path) as prefix, write_atomically(path, prefix) as temporary_path:
        check_path(path, overwrite, inputs)  # The previous holder of the lock may have created it.
        yield temporary_path
        check_path(path, overwrite, inputs)


@contextmanager
def write_atomically(path: Path, prefix: str = _TEMPORARY_PREFIX) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory; sync it and rename it to ``path`` unless the block raises.

    An existing ``path`` is replaced, and its permission bits are kept.
    """
    target_path = path.resolve()
    with report_write_errors(path):
        target_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_directory = Path(tempfile.mkdtemp(prefix=prefix, dir=target_path.parent))
        temporary_path = temporary_directory / "new"
        try:
            yield temporary_path
            _sync_files(temporary_path)
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            if temporary_path.is_dir() and target_path.is_dir():
                target_path.rename(temporary_directory / "old")
            os.replace(temporary_path, target_path)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)


def write_bytes(path: Path, data: bytes) -> None:
    """Replace the file ``path`` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Convert the ``OSError`` of a full or read-only disk to an ``MscanError`` that names ``path``."""
    try:
        yield
    except OSError as error:
        if error.errno in _WRITE_ERRNOS:
            raise MscanError(f"cannot write {path}: {os.strerror(error.errno)}") from error
        raise


@contextmanager
def _lock_output(path: Path) -> Iterator[str]:
    """Hold the lock of ``path``, and yield the name prefix that the holder uses for temporary directories."""
    from filelock import FileLock, Timeout  # Importing it takes 50 ms.

    target_path = path.resolve()
    target_path.parent.mkdir(parents=True, exist_ok=True)
    # A digest, because the name itself may already have the maximum length.
    prefix = _TEMPORARY_PREFIX + hashlib.sha256(os.fsencode(target_path.name)).hexdigest()[:12]
    lock_path = target_path.parent / f"{prefix}.lock"
    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout as error:
        raise MscanError(f"{path} is being written by another process") from error
    with lock:
        try:
            for stale_directory in target_path.parent.glob(f"{prefix}-*"):  # Left by a killed process.
                shutil.rmtree(stale_directory, ignore_errors=True)
            yield f"{prefix}-"
        finally:
            lock_path.unlink(missing_ok=True)  # filelock detects a lock file that was unlinked before its flock.


def _sync_files(path: Path) -> None:
    for file_path in path.rglob("*") if path.is_dir() else [path]:
        if file_path.is_file():
            with file_path.open("rb") as file:
                os.fsync(file.fileno())
