"""The Caffe layer for the softmax loss with label smoothing."""

from __future__ import annotations

from typing import Any

import caffe
import numpy as np

from mscan.layers.param_str import parse_param_str
from mscan.layers.reporting import print_exceptions
from mscan.layers.smoothing import compute_smoothed_loss


class SmoothedSoftmaxLoss(caffe.Layer):
    """Bottoms: scores (B, K) and labels (B,). Top: the mean loss. ``param_str``: ``{"smoothing": 0.1}``."""

    @print_exceptions()
    def setup(self, bottom: Any, top: Any) -> None:
        if len(bottom) != 2 or len(bottom[0].shape) != 2:
            raise ValueError("SmoothedSoftmaxLoss takes two bottoms: scores of shape (batch, classes), and labels")
        self.smoothing = parse_param_str(self.param_str, "smoothing")["smoothing"]

    def reshape(self, bottom: Any, top: Any) -> None:
        top[0].reshape(1)

    @print_exceptions()
    def forward(self, bottom: Any, top: Any) -> None:
        scores, labels = bottom[0].data, bottom[1].data
        if labels.max() >= scores.shape[1]:
            raise ValueError(f"found label {labels.max():.0f}, but the classifier has {scores.shape[1]} outputs")
        top[0].data[0], self.gradient = compute_smoothed_loss(scores, labels, self.smoothing, np)

    def backward(self, top: Any, propagate_down: Any, bottom: Any) -> None:
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff[0] * self.gradient
