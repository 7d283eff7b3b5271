"""The Caffe layer for Eq. 1, the spatial transformer's grid generator and bilinear sampler."""

from __future__ import annotations

from typing import Any

import caffe
import numpy as np

from mscan.layers.param_str import parse_param_str
from mscan.layers.reporting import print_exceptions
from mscan.layers.sampling import Crop


class AffineSampler(caffe.Layer):
    """Bottoms: images (B, C, H, W) and theta (B, 4). Top: crops. ``param_str``: ``{"height": 96, "width": 64}``."""

    @print_exceptions()
    def setup(self, bottom: Any, top: Any) -> None:
        if len(bottom) != 2 or tuple(bottom[1].shape) != (bottom[0].shape[0], 4):
            raise ValueError("AffineSampler takes two bottoms: images, and theta of shape (batch, 4)")
        parameters = parse_param_str(self.param_str, "height", "width")
        self.size = parameters["height"], parameters["width"]

    def reshape(self, bottom: Any, top: Any) -> None:
        top[0].reshape(*bottom[0].data.shape[:2], *self.size)

    def forward(self, bottom: Any, top: Any) -> None:
        self.crop = Crop(bottom[0].data, bottom[1].data, self.size, np)
        top[0].data[...] = self.crop.pixels

    def backward(self, top: Any, propagate_down: Any, bottom: Any) -> None:
        columns, image_gradient = self.crop.compute_gradients(top[0].diff, include_images=propagate_down[0])
        if propagate_down[0]:
            bottom[0].diff[...] = image_gradient
        if propagate_down[1]:
            bottom[1].diff[...] = np.stack(columns, 1)
