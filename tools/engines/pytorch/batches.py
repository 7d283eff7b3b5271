"""The data layer's batches as tensors."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from mscan.layers.augmentation import apply_transforms, draw_transforms
from mscan.layers.batches import DataLayerConfig
from mscan.layers.preprocessing import MEAN, preprocess_pixels
from mscan.layers.records import RecordReader

_CHUNK_SIZE = 1024


class BatchLoader:
    """Produces a batch in two stages: ``read_arrays`` on the host, then ``assemble_batch`` on the device.

    The images stay on the device if they fit in ``memory_limit_bytes``. Otherwise a thread prefetches one batch.
    """

    def __init__(self, config: DataLayerConfig, device: torch.device, memory_limit_bytes: int) -> None:
        self.config = config
        self._device = device
        self.reader = RecordReader(config.store, config.subset, config.split)
        self._mean = torch.from_numpy(MEAN).to(device)
        self._executor = ThreadPoolExecutor(1)
        self._prefetched: dict[range, Future[tuple[np.ndarray, np.ndarray]]] = {}
        self._resident: tuple[Tensor, Tensor] | None = None
        self.image_shape = self.reader.read_image_shape()
        shape = len(self.reader), *self.image_shape
        if np.prod(shape) <= memory_limit_bytes:
            self._resident = self._read_all_records(shape)

    def _read_all_records(self, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        image_count = shape[0]
        pixels = torch.empty(shape, dtype=torch.uint8, device=self._device)
        labels = torch.empty(image_count, dtype=torch.int64, device=self._device)
        for start in range(0, image_count, _CHUNK_SIZE):
            end = min(start + _CHUNK_SIZE, image_count)
            chunk_pixels, chunk_labels = self.reader.read_records(np.arange(start, end))
            pixels[start:end] = torch.from_numpy(chunk_pixels)
            labels[start:end] = torch.from_numpy(chunk_labels)
        return pixels, labels

    def _plan_batches(self, iterations: range) -> tuple[np.ndarray, np.ndarray]:
        plans = [self.config.plan_batch(iteration, len(self.reader)) for iteration in iterations]
        indices, mirror_masks = zip(*plans, strict=True)
        return np.concatenate(indices), np.concatenate(mirror_masks)

    def _submit_read(self, iterations: range) -> Future[tuple[np.ndarray, np.ndarray]]:
        indices, _ = self._plan_batches(iterations)
        return self._executor.submit(self.reader.read_records, indices)

    def read_arrays(self, iterations: range) -> list[np.ndarray]:
        """Return what the device needs to assemble the batches of ``iterations`` as one batch.

        That is the mirror mask, then the indices or else pixels and labels, then any augmentation's transforms.
        """
        indices, mirror_mask = self._plan_batches(iterations)
        arrays = [mirror_mask]
        if self._resident:
            arrays.append(indices)
        else:
            future = self._prefetched.get(iterations) or self._submit_read(iterations)
            next_iterations = range(iterations.stop, iterations.stop + len(iterations))
            self._prefetched = {next_iterations: self._submit_read(next_iterations)}
            arrays.extend(future.result())
        if self.config.has_augmentation:
            arrays.append(np.concatenate([draw_transforms(self.config, iteration) for iteration in iterations]))
        return arrays

    def assemble_batch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return preprocessed images and labels, from device copies of ``read_arrays``. A CUDA graph can capture it."""
        if self._resident:
            pixels, labels = (records.index_select(0, tensors[1]) for records in self._resident)
        else:
            pixels, labels = tensors[1:3]
        pixels = torch.where(tensors[0].view(-1, 1, 1, 1), pixels.flip(3), pixels)
        images = preprocess_pixels(pixels, self._mean)
        if self.config.has_augmentation:
            images = apply_transforms(images, tensors[-1], torch)
        return [images, labels]

    def load_batch(self, iterations: range) -> list[Tensor]:
        """Run both stages."""
        return self.assemble_batch([torch.from_numpy(array).to(self._device) for array in self.read_arrays(iterations)])
