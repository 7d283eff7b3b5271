"""The bias of the 4-dimension FC layer that predicts theta.

It is a separate layer because no Caffe filler initialises four biases to four given values.
"""

from __future__ import annotations

from typing import Any

import caffe

from mscan.layers.param_str import parse_param_str
from mscan.layers.reporting import print_exceptions


class ThetaBias(caffe.Layer):
    """Adds a learned bias to a (B, 4) bottom. ``param_str``: ``{"start": [s_x, t_x, s_y, t_y]}``."""

    @print_exceptions()
    def setup(self, bottom: Any, top: Any) -> None:
        self.blobs.add_blob(4)
        self.blobs[0].data[...] = parse_param_str(self.param_str, "start")["start"]

    def reshape(self, bottom: Any, top: Any) -> None:
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom: Any, top: Any) -> None:
        top[0].data[...] = bottom[0].data + self.blobs[0].data

    def backward(self, top: Any, propagate_down: Any, bottom: Any) -> None:
        self.blobs[0].diff[...] += top[0].diff.sum(0)
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff
