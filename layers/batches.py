"""Selects the images of each batch, as a pure function of seed and iteration, so that a run resumes exactly."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

FIRST_ITERATION_VARIABLE = "MSCAN_FIRST_ITERATION"  # Caffe does not pass the resumed iteration to its layers.


@lru_cache(maxsize=2)
def _plan_epoch(seed: int, epoch: int, image_count: int) -> tuple[np.ndarray, np.ndarray]:
    # RandomState's stream is stable across numpy versions; the two engines run under different ones.
    rng = np.random.RandomState([seed, epoch])
    return rng.permutation(image_count), rng.rand(image_count) < 0.5


@dataclass(frozen=True)
class DataLayerConfig:
    """The ``param_str`` of the data layer. With a seed it shuffles and mirrors; without, it reads in order."""

    store: str
    subset: str
    batch_size: int
    seed: int | None = None
    split: int | None = None
    shift: float = 0  # the largest horizontal shift, as a fraction of the width; vertically, half that fraction
    zoom: float = 0  # the largest relative change of scale
    erase: float = 0  # the probability that a box is erased
    jitter: float = 0  # the largest relative change of brightness, contrast and saturation; of a channel, a third

    @property
    def has_augmentation(self) -> bool:
        return bool(self.shift or self.zoom or self.erase or self.jitter)

    def plan_batch(self, iteration: int, image_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the batch's indices among ``image_count`` images, and its mirror mask. A batch can span epochs."""
        sample_numbers = iteration * self.batch_size + np.arange(self.batch_size)
        epochs, indices = np.divmod(sample_numbers, image_count)
        mirror_mask = np.zeros(self.batch_size, bool)
        if self.seed is None:
            return indices, mirror_mask
        for epoch in range(epochs[0], epochs[-1] + 1):
            permutation, epoch_mirror_mask = _plan_epoch(self.seed, epoch, image_count)
            epoch_mask = epochs == epoch
            mirror_mask[epoch_mask] = epoch_mirror_mask[indices[epoch_mask]]
            indices[epoch_mask] = permutation[indices[epoch_mask]]
        return indices, mirror_mask
