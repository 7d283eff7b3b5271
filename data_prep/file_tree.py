"""The files of a dataset in a directory or a zip, without operating systems' metadata files."""

import io
import os
import posixpath
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from mscan.data_prep.errors import MscanError
from mscan.data_prep.images import IMAGE_SUFFIXES, decode_image

MAX_MEMBER_BYTES = 512 * 2**20
_MAX_ENCLOSING_DEPTH = 3
_MAX_ENCLOSING_SUBDIRECTORIES = 12  # A directory with more contains identities, not an enclosed dataset.
_MAX_LISTED_ENTRIES = 6


def format_entries(entries: Sequence[str]) -> str:
    """Return the first few ``entries`` of a directory, for an error message."""
    ellipsis = ["..."] if len(entries) > _MAX_LISTED_ENTRIES else []
    return ", ".join([*entries[:_MAX_LISTED_ENTRIES], *ellipsis]) or "nothing"


def _is_os_metadata(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _index_members(archive: zipfile.ZipFile) -> dict[str, dict[str, bool]]:
    """Return, for each directory of a zip, whether each of its entries is a directory."""
    entries: dict[str, dict[str, bool]] = defaultdict(dict)
    for member in archive.namelist():
        components = member.split("/")
        for depth, component in enumerate(filter(None, components)):
            parent = "/".join(components[:depth])
            entries[parent][component] = depth + 1 < len(components)
    return entries


class FileTree:
    """An ``ImageSource``. Names are relative to ``path``, with forward slashes; the top directory is ``""``."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._archive: zipfile.ZipFile | None = None
        if not path.exists():
            raise MscanError(f"{path} does not exist")
        if not path.is_dir():
            try:
                self._archive = zipfile.ZipFile(path)
            except zipfile.BadZipFile as error:
                raise MscanError(f"{path} is neither a directory nor a complete zip file") from error
            self._archive_entries = _index_members(self._archive)

    def list_directories(self, directory: str) -> list[str]:
        return self._list_entries(directory, is_directory=True)

    def list_files(self, directory: str) -> list[str]:
        return self._list_entries(directory, is_directory=False)

    def list_images(self, directory: str, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[str]:
        """Return the sorted full names of the images directly in ``directory``."""
        prefix = posixpath.join(directory, "")
        return [prefix + name for name in self.list_files(directory) if name.lower().endswith(suffixes)]

    def walk_images(self, directory: str = "") -> Iterator[str]:
        """Yield the full names of all images in and below ``directory``."""
        yield from self.list_images(directory)
        real_path = (self.path / directory).resolve()
        for name in self.list_directories(directory):
            links_to_ancestor = not self._archive and real_path.is_relative_to((real_path / name).resolve())
            if not links_to_ancestor:
                yield from self.walk_images(posixpath.join(directory, name))

    def find_parent(self, *markers: str) -> str | None:
        """Return the shallowest directory that has one of ``markers`` as a subdirectory, or None."""
        candidates = [""]
        for _ in range(_MAX_ENCLOSING_DEPTH + 1):
            children = {directory: self.list_directories(directory) for directory in candidates}
            parents = [directory for directory, names in children.items() if set(markers) & set(names)]
            if len(parents) > 1:
                raise MscanError(f"{self.path} contains several datasets ({parents[0]}, {parents[1]}); pass one")
            if parents:
                return parents[0]
            candidates = [
                posixpath.join(directory, name)
                for directory, names in children.items()
                if len(names) <= _MAX_ENCLOSING_SUBDIRECTORIES
                for name in names
            ]
        return None

    def find_dataset_root(self, title: str, *required_directories: str) -> str:
        """Return the directory that contains all ``required_directories``, or raise an error that lists its entries."""
        root = self.find_parent(*required_directories) or ""
        directories = self.list_directories(root)
        if not set(required_directories) <= set(directories):
            expected = ", ".join(f"{name}/" for name in required_directories)
            actual = format_entries([f"{name}/" for name in directories] + self.list_files(root))
            raise MscanError(f"{self.format_path(root)} is not {title}: expected {expected}; found {actual}")
        return root

    def format_path(self, name: str) -> str:
        return os.path.join(self.path, name) if name else str(self.path)

    def open_file(self, name: str) -> IO[bytes]:
        path = self.format_path(name)
        try:
            if self._archive is None:
                return open(path, "rb")
            if self._archive.getinfo(name).file_size > MAX_MEMBER_BYTES:
                raise MscanError(f"{path} unpacks to more than {MAX_MEMBER_BYTES:,} bytes, the limit")
            return io.BytesIO(self._archive.read(name))
        except (FileNotFoundError, KeyError) as error:
            raise MscanError(f"{path} is missing") from error
        except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise MscanError(f"{path} cannot be unpacked: {error}") from error

    def load_image(self, name: str) -> np.ndarray:
        with self.open_file(name) as file:
            return decode_image(file, self.format_path(name))

    def get_change_time(self, name: str) -> float:
        return os.stat(self.path if self._archive else self.format_path(name)).st_ctime

    def _list_entries(self, directory: str, is_directory: bool) -> list[str]:
        if self._archive:
            entries = self._archive_entries[directory]
        else:
            with os.scandir(self.path / directory) as scanned_entries:
                entries = {entry.name: entry.is_dir() for entry in scanned_entries}
        return sorted(name for name in entries if entries[name] == is_directory and not _is_os_metadata(name))
