"""Derives the identity, the camera and the subset of each image from a listing of file names."""

import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mscan.data_prep.errors import MscanError


@dataclass(frozen=True)
class NamingRule:
    """How a dataset encodes labels in paths of the form ``[subset directory/][identity directory/.../]file``."""

    subset_by_directory: Mapping[str, str]  # Keys are lower-case. Empty if paths have no subset directory.
    file_pattern: re.Pattern[str]  # matches a whole file name, with the groups ``pid`` and optionally ``camera``
    mismatch_description: str  # completes the sentence "PATH is ..." for a file without an identity


class ImageLabel(NamedTuple):
    name: str
    identity: str | int  # the name of an identity directory, or the pid in a file name
    camera: int | None
    subset: str | None


def label_images(
    names: Iterable[str], rule: NamingRule, root: str = "", format_path: Callable[[str], str] = str
) -> list[ImageLabel]:
    """Label a listing, or raise ``MscanError`` naming the first file that is ambiguous.

    Args:
        names: The images' paths below ``root``, with forward slashes and starting with ``root``.
        rule: The dataset's naming rule. An identity directory takes precedence over the pid in a file name.
        root: The dataset's top directory.
        format_path: Converts a name to the path that an error message shows.
    """
    prefix = posixpath.join(root, "")
    labels = []
    unnamed_images = []
    for name in names:
        *directories, file_name = name.removeprefix(prefix).split("/")
        subset = rule.subset_by_directory[directories.pop(0).lower()] if rule.subset_by_directory else None
        match = rule.file_pattern.fullmatch(file_name)
        camera = int(match["camera"]) if match and "camera" in rule.file_pattern.groupindex else None
        if directories:
            labels.append(ImageLabel(name, unicodedata.normalize("NFC", directories[0]), camera, subset))
        elif match:
            labels.append(ImageLabel(name, int(match["pid"]), camera, subset))
        else:
            unnamed_images.append(name)

    numbered_images = [label.name for label in labels if isinstance(label.identity, int)]
    has_identity_directories = len(numbered_images) < len(labels)
    if has_identity_directories and (unnamed_images or numbered_images):
        path = format_path((unnamed_images or numbered_images)[0])
        raise MscanError(f"{path} is not in an identity subdirectory, but other images are; move it into one")
    if unnamed_images:
        raise MscanError(f"{format_path(unnamed_images[0])} is {rule.mismatch_description}")
    return labels
