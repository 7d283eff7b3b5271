"""The Caffe layer for Eq. 3, the value range constraint on the scales."""

from mscan.layers.constraints import compute_positive_scale_loss
from mscan.layers.theta_loss import ThetaLoss


class PositiveScaleLoss(ThetaLoss):
    """``param_str``: ``{"beta": 0.1}``."""

    compute_loss = compute_positive_scale_loss
