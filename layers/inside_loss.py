"""The Caffe layer for Eq. 4, which keeps a part inside the image."""

from mscan.layers.constraints import compute_inside_loss
from mscan.layers.theta_loss import ThetaLoss


class InsideLoss(ThetaLoss):
    """``param_str``: ``{"gamma": 1.0}``."""

    compute_loss = compute_inside_loss
