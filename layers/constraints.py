"""Eq. 2-4: the three constraints on theta = (s_x, t_x, s_y, t_y), for numpy and torch.

Each function takes ``theta`` of shape (B, 4). It returns the mean loss over the batch, and the four columns of its
gradient, each (B,). The other parameters are the keys of the layers' ``param_str``.
"""

from __future__ import annotations

import inspect
from typing import Callable, List, Sequence, Tuple

from mscan.layers.arrays import Array

LossAndGradient = Tuple[Array, List[Array]]


def list_parameter_names(compute_loss: Callable[..., LossAndGradient]) -> list[str]:
    """Return the keys of ``param_str`` for one of the functions below."""
    return list(inspect.signature(compute_loss).parameters)[1:]


def _average_over_batch(losses: Array, columns: list[Array]) -> LossAndGradient:
    return losses.mean(), [column / losses.shape[0] for column in columns]


def compute_center_loss(theta: Array, center: Sequence[float], alpha: float) -> LossAndGradient:
    """Eq. 2, L_cen: penalise a squared distance of more than ``alpha`` from the prior ``center`` (C_x, C_y)."""
    offset_x = theta[:, 1] - center[0]
    offset_y = theta[:, 3] - center[1]
    excess = offset_x**2 + offset_y**2 - alpha
    active_mask = excess > 0
    zero = 0 * offset_x
    return _average_over_batch(excess * active_mask / 2, [zero, offset_x * active_mask, zero, offset_y * active_mask])


def compute_positive_scale_loss(theta: Array, beta: float) -> LossAndGradient:
    """Eq. 3, L_pos: penalise a scale below ``beta``, which would mirror or collapse the part."""
    deficit = beta - theta[:, ::2]
    active_mask = deficit > 0
    zero = 0 * deficit[:, 0]
    columns = [zero - 1 * active_mask[:, 0], zero, zero - 1 * active_mask[:, 1], zero]
    return _average_over_batch((deficit * active_mask).sum(1), columns)


def compute_inside_loss(theta: Array, gamma: float) -> LossAndGradient:
    """Eq. 4, L_in: penalise an edge whose squared coordinate exceeds ``gamma``. The ± sign gives four hinges."""
    losses = 0
    columns = []
    for scale, shift in ((theta[:, 0], theta[:, 1]), (theta[:, 2], theta[:, 3])):
        plus, minus = scale + shift, scale - shift
        plus_excess, minus_excess = plus**2 - gamma, minus**2 - gamma
        plus_mask, minus_mask = plus_excess > 0, minus_excess > 0
        losses = losses + (plus_excess * plus_mask + minus_excess * minus_mask) / 2
        plus_gradient, minus_gradient = plus * plus_mask, minus * minus_mask
        columns += [plus_gradient + minus_gradient, plus_gradient - minus_gradient]
    return _average_over_batch(losses, columns)
