"""A net's blobs in one flat tensor, so that a solver's update is a few operations."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mscan.tools.engines.pytorch.fillers import fill_blob
from mscan.tools.nets.caffe_files import Weights
from mscan.tools.nets.fused_layers import BiasFreeConvolution
from mscan.tools.nets.graph import Graph
from mscan.tools.nets.layer_types import Layer

# Triton and cuDNN use their fastest kernels only on tensors that start at a multiple of 16 bytes.
_ALIGNMENT = 8


class Parameters:
    """``values`` holds the learned blobs, then BatchNorm's sums. Filters are stored channels-last.

    ``gradient``, ``lr_mults`` and ``decay_mults`` have one element for each learned value.
    ``trainable_blobs`` are the leaves of autograd: filters in ``dtype``, other blobs with at least 32 bits.
    """

    def __init__(self, graph: Graph, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        self._blobs = graph.blobs
        self._offsets = [0] * len(graph.blobs)
        size = 0
        for index, blob in enumerate(graph.blobs):
            if blob.is_learned:
                self._offsets[index] = size
                size += math.ceil(math.prod(blob.shape) / _ALIGNMENT) * _ALIGNMENT
        self._learned_size = size
        for index, blob in enumerate(graph.blobs):
            if not blob.is_learned:
                self._offsets[index] = size
                size += math.prod(blob.shape)
        self._norm_names = list(dict.fromkeys(blob.layer_name for blob in graph.blobs if not blob.is_learned))

        self.values = torch.zeros(size, device=device, dtype=torch.promote_types(dtype, torch.float32))
        rng = np.random.RandomState(seed)
        self.assign_arrays(self.values, [fill_blob(blob, rng) for blob in graph.blobs])
        self.lr_mults = self._expand([blob.lr_mult for blob in graph.blobs])[: self._learned_size]
        self.decay_mults = self._expand([blob.decay_mult for blob in graph.blobs])[: self._learned_size]
        fractions = self._expand([blob.moving_average_fraction or 0 for blob in graph.blobs])
        self._moving_average_fractions = fractions[self._learned_size :]
        self._one = self.values.new_ones(1)
        self._mean_indices = self._bias_indices = torch.zeros(0, dtype=torch.int64, device=device)

        self._rounded_values = self.values.to(dtype)
        gradient = torch.zeros_like(self.values)
        self.gradient = gradient[: self._learned_size]
        self._leaves: list[Tensor] = []
        self._gradient_views: list[Tensor] = []
        trainable = []
        views = map(self._create_views, (self.values, self._rounded_values, gradient))
        for blob, full_view, rounded_view, gradient_view in zip(graph.blobs, *views, strict=True):
            view = rounded_view if len(blob.shape) == 4 else full_view
            trainable.append(view)
            if blob.is_learned:
                self._leaves.append(view.requires_grad_())
                self._gradient_views.append(gradient_view)
        self.trainable_blobs = self._group_by_layer(trainable)

    def _create_views(self, flat: Tensor) -> list[Tensor]:
        """Return each blob of ``flat``, in Caffe's order and shape."""
        views = []
        for blob, offset in zip(self._blobs, self._offsets, strict=True):
            elements = flat[offset : offset + math.prod(blob.shape)]
            if len(blob.shape) == 4:
                filter_count, channel_count, height, width = blob.shape
                view = elements.view(filter_count, height, width, channel_count).permute(0, 3, 1, 2)
            else:
                view = elements.view(blob.shape)
            views.append(view.detach())
        return views

    def _expand(self, blob_values: list[float]) -> Tensor:
        """Return a flat tensor that repeats one value over each blob."""
        flat = torch.zeros_like(self.values, device="cpu")
        for view, value in zip(self._create_views(flat), blob_values, strict=True):
            view.fill_(value)
        return flat.to(self.values.device)

    def _group_by_layer[Item](self, items: list[Item]) -> dict[str, list[Item]]:
        groups: dict[str, list[Item]] = {}
        for blob, item in zip(self._blobs, items, strict=True):
            groups.setdefault(blob.layer_name, []).append(item)
        return groups

    def get_blobs(self) -> dict[str, list[Tensor]]:
        return self._group_by_layer(self._create_views(self.values))

    def copy_arrays(self, flat: Tensor) -> list[np.ndarray]:
        """Return each blob of ``flat``, which has the layout of ``values``."""
        return [view.numpy().copy() for view in self._create_views(flat.cpu())]

    def assign_arrays(self, flat: Tensor, arrays: Sequence[np.ndarray]) -> None:
        staged = torch.zeros_like(flat, device="cpu")
        for view, array in zip(self._create_views(staged), arrays, strict=True):
            view.numpy()[...] = array
        flat.copy_(staged)

    def copy_weights(self) -> Weights:
        return self._group_by_layer(self.copy_arrays(self.values))

    def load_weights(self, weights: Weights) -> None:
        """Like Caffe, load the layers that ``weights`` contains, by name."""
        arrays = []
        for name, current_arrays in self.copy_weights().items():
            arrays += weights.get(name, current_arrays)
        self.assign_arrays(self.values, arrays)

    def track_dropped_biases(self, layers: list[Layer]) -> None:
        """Make ``update_statistics`` add each ``BiasFreeConvolution``'s bias to the batch mean of its BatchNorm."""
        indices = self._group_by_layer(self._create_views(torch.arange(len(self.values))))
        index_pairs = [torch.zeros(2, 0, dtype=torch.int64)]
        for layer in layers:
            if isinstance(layer, BiasFreeConvolution) and layer.convolution.bias_filler is not None:
                mean_indices = indices[layer.norm_name][0] - self._learned_size
                index_pairs.append(torch.stack([mean_indices, indices[layer.name][1]]))
        self._mean_indices, self._bias_indices = torch.cat(index_pairs, 1).to(self.values.device)

    def round_filters(self) -> None:
        """Update ``trainable_blobs`` from ``values``, with one operation for all filters."""
        if self._rounded_values is not self.values:
            self._rounded_values.copy_(self.values)

    def compute_gradients(self, loss: Tensor) -> Sequence[Tensor | None]:
        return torch.autograd.grad(loss, self._leaves, allow_unused=True)

    def store_gradients(self, gradients: Sequence[Tensor | None], accumulate: bool) -> None:
        """Copy the result of ``compute_gradients`` to ``gradient``, or add it if ``accumulate``."""
        # On a GPU, _foreach_copy_ is one kernel if the sources have one dtype and the strides of their destinations.
        groups = defaultdict(list)
        for view, gradient in zip(self._gradient_views, gradients, strict=True):
            if gradient is not None:
                groups[gradient.dtype, gradient.stride() == view.stride()].append((view, gradient))
        for pairs in groups.values():
            destinations, sources = zip(*pairs, strict=True)
            store = torch._foreach_add_ if accumulate else torch._foreach_copy_
            store(destinations, sources)

    def update_statistics(self, statistics: dict[str, Tensor]) -> None:
        """Decay BatchNorm's sums, and add each layer's batch mean and variance (2, C) and 1."""
        if self._norm_names:
            terms = torch.cat([term for name in self._norm_names for term in (statistics[name].view(-1), self._one)])
            terms.index_add_(0, self._mean_indices, self.values.index_select(0, self._bias_indices))
            self.values[self._learned_size :].mul_(self._moving_average_fractions).add_(terms)
