"""The Caffe layer for Eq. 2, the center constraint."""

from mscan.layers.constraints import compute_center_loss
from mscan.layers.theta_loss import ThetaLoss


class CenterLoss(ThetaLoss):
    """``param_str``: ``{"center": [C_x, C_y], "alpha": 0.5}``."""

    compute_loss = compute_center_loss
