"""The base class of the three constraint layers: the Caffe interface of a loss on theta."""

from __future__ import annotations

from typing import Any, Callable

import caffe
import numpy as np

from mscan.layers.constraints import LossAndGradient, list_parameter_names
from mscan.layers.param_str import parse_param_str
from mscan.layers.reporting import print_exceptions


class ThetaLoss(caffe.Layer):
    """Bottom: theta (B, 4). Top: the mean loss. ``param_str``: the constraint's arguments as a JSON object."""

    compute_loss: Callable[..., LossAndGradient]

    @print_exceptions()
    def setup(self, bottom: Any, top: Any) -> None:
        if len(bottom) != 1 or tuple(bottom[0].shape)[1:] != (4,):
            raise ValueError(f"{type(self).__name__} takes one bottom, theta, of shape (batch, 4)")
        self.arguments = parse_param_str(self.param_str, *list_parameter_names(type(self).compute_loss))

    def reshape(self, bottom: Any, top: Any) -> None:
        top[0].reshape(1)

    @print_exceptions()
    def forward(self, bottom: Any, top: Any) -> None:
        top[0].data[0], self.gradient_columns = type(self).compute_loss(bottom[0].data, **self.arguments)

    def backward(self, top: Any, propagate_down: Any, bottom: Any) -> None:
        if propagate_down[0]:
            # Caffe stores loss_weight in top[0].diff; the layer must apply it.
            bottom[0].diff[...] = top[0].diff[0] * np.stack(self.gradient_columns, 1)
