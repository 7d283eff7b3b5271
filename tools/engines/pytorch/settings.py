"""Reads a solver file, and computes its learning rate as Caffe does."""

import math
from itertools import pairwise
from pathlib import Path

from mscan.data_prep.errors import MscanError
from mscan.prototxt.schema import Message, SolverParameter
from mscan.tools.nets.caffe_files import read_prototxt
from mscan.tools.nets.fields import check_fields

_IMPLEMENTED_FIELDS = (
    "net type base_lr lr_policy gamma power stepsize stepvalue max_iter iter_size clip_gradients momentum momentum2 "
    "delta weight_decay display average_loss snapshot snapshot_prefix solver_mode device_id random_seed test_iter "
    "test_interval test_initialization"
)


def read_solver_settings(path: Path) -> Message:
    """Return the solver in ``path``. Whatever the engine does not implement is rejected by name."""
    settings = read_prototxt(path, SolverParameter)
    try:
        _check_settings(settings)
    except ValueError as error:
        raise MscanError(f"{path}: {error}") from error
    return settings


def _check_settings(settings: Message) -> None:
    check_fields(settings, _IMPLEMENTED_FIELDS)
    if not settings.net:
        raise ValueError("the field net is missing")
    if settings.type not in ("SGD", "Nesterov", "Adam"):
        raise ValueError(f'type: "{settings.type}" is not implemented; "SGD", "Nesterov" and "Adam" are')
    positive_fields = ["iter_size", "average_loss", "max_iter"]
    if settings.lr_policy in ("step", "sigmoid"):
        positive_fields.append("stepsize")
    for name in positive_fields:
        if getattr(settings, name) < 1:
            raise ValueError(f"{name} must be at least 1, found {getattr(settings, name)}")
    if any(earlier >= later for earlier, later in pairwise(settings.stepvalue)):
        raise ValueError(f"stepvalue must increase, found {list(settings.stepvalue)}")
    if len(settings.test_iter) > 1:
        raise ValueError("more than one test_iter is not implemented")
    compute_learning_rate(settings, 0)


def count_rate_drops(settings: Message, iteration: int) -> int:
    """Return Caffe's ``current_step`` during ``iteration``."""
    if settings.lr_policy == "step":
        return int(iteration // settings.stepsize)
    if settings.lr_policy == "multistep":
        return sum(iteration >= value for value in settings.stepvalue)
    return 0


def compute_learning_rate(settings: Message, iteration: int) -> float:
    match settings.lr_policy:
        case "fixed":
            factor = 1.0
        case "step" | "multistep":
            factor = settings.gamma ** count_rate_drops(settings, iteration)
        case "exp":
            factor = settings.gamma**iteration
        case "inv":
            factor = (1 + settings.gamma * iteration) ** -settings.power
        case "poly":
            factor = (1 - iteration / settings.max_iter) ** settings.power
        case "sigmoid":  # Written with tanh, which cannot overflow.
            factor = (1 + math.tanh(settings.gamma * (iteration - settings.stepsize) / 2)) / 2
        case _:
            raise ValueError(f'lr_policy: "{settings.lr_policy}" is not implemented')
    return float(settings.base_lr * factor)
