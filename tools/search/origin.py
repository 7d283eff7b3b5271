"""Locates the images behind gallery names, so that they can be printed and shown."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from mscan.data_prep.dataset import ImageSource
from mscan.data_prep.datasets import open_image_source
from mscan.data_prep.errors import MscanError
from mscan.tools.evaluation.features_file import FeaturesAttributes


@dataclass(frozen=True)
class ImageOrigin:
    """The dataset that image names are relative to. It may be unknown or deleted: features outlive their images."""

    path: Path | None
    variant: str | None = None  # CUHK03's boxes

    @classmethod
    def from_attributes(cls, attributes: FeaturesAttributes, source: Path | None = None) -> Self:
        """Use the dataset that a features file records, or ``source`` if the dataset has moved."""
        recorded_source = Path(attributes.source) if attributes.source else None
        return cls(source or recorded_source, attributes.dataset_variant or None)

    @cached_property
    def _source(self) -> ImageSource | None:
        try:
            return open_image_source(self.path, self.variant) if self.path else None
        except MscanError:
            return None

    def format_path(self, name: str) -> str:
        return os.path.join(self.path or "", name)

    def load_image(self, name: str) -> np.ndarray | None:
        """Return the image as uint8 RGB (H, W, 3), or None if it cannot be loaded."""
        if self._source is None:
            return None
        try:
            return self._source.load_image(name)
        except MscanError:
            return None
