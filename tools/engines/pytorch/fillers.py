"""Caffe's weight fillers."""

import math

import numpy as np

from mscan.data_prep.errors import MscanError
from mscan.tools.nets.graph import Blob


def _compute_fan(blob: Blob) -> float:
    filler = blob.filler
    assert not isinstance(filler, tuple)
    size = math.prod(blob.shape)
    fan_in = size / math.prod(blob.shape[:1])
    fan_out = size / math.prod(blob.shape[1:2])
    fans = {filler.FAN_IN: fan_in, filler.FAN_OUT: fan_out, filler.AVERAGE: (fan_in + fan_out) / 2}
    return fans[filler.variance_norm]


def fill_blob(blob: Blob, rng: np.random.RandomState) -> np.ndarray:
    """Return the initial values of ``blob``."""
    filler = blob.filler
    if isinstance(filler, tuple):
        return np.array(filler)
    if filler.sparse >= 0:
        raise MscanError(f"layer {blob.layer_name!r}: the filler field sparse is not implemented")
    match filler.type:
        case "constant":
            return np.full(blob.shape, filler.value)
        case "uniform":
            return rng.uniform(filler.min, filler.max, blob.shape)
        case "gaussian":
            return rng.normal(filler.mean, filler.std, blob.shape)
        case "xavier":
            return rng.uniform(-1, 1, blob.shape) * math.sqrt(3 / _compute_fan(blob))
        case "msra":
            return rng.normal(0, math.sqrt(2 / _compute_fan(blob)), blob.shape)
    raise MscanError(f"layer {blob.layer_name!r}: the filler type {filler.type!r} is not implemented")
