"""Caffe's SGD, Nesterov and Adam updates, on the flat tensors of ``Parameters``."""

import math

import torch

from mscan.prototxt.schema import Message
from mscan.tools.engines.pytorch.parameters import Parameters
from mscan.tools.engines.pytorch.settings import compute_learning_rate


class Optimiser:
    """``histories`` are the blobs of a solverstate: the momentum, and for Adam also the second moment."""

    def __init__(self, settings: Message, parameters: Parameters) -> None:
        self._settings = settings
        self._parameters = parameters
        history_count = 2 if settings.type == "Adam" else 1
        self.histories = [torch.zeros_like(parameters.values) for _ in range(history_count)]
        self._learning_rate = parameters.values.new_zeros(())  # A tensor, so that a CUDA graph reads its new value.

    def set_iteration(self, iteration: int) -> None:
        settings = self._settings
        learning_rate = compute_learning_rate(settings, iteration)
        if settings.type == "Adam":  # the bias correction of both moments
            learning_rate *= math.sqrt(1 - settings.momentum2 ** (iteration + 1))
            learning_rate /= 1 - settings.momentum ** (iteration + 1)
        self._learning_rate.fill_(learning_rate)

    def apply_update(self) -> None:
        """Update the weights from ``parameters.gradient``, which is a sum over ``iter_size`` batches."""
        settings, parameters = self._settings, self._parameters
        gradient = parameters.gradient
        weights, first_moment, *second_moments = (
            flat[: len(gradient)] for flat in (parameters.values, *self.histories)
        )
        if settings.clip_gradients >= 0:
            norm = torch.linalg.vector_norm(gradient)
            gradient = gradient * torch.where(norm > settings.clip_gradients, settings.clip_gradients / norm, 1)
        if settings.iter_size > 1:
            gradient = gradient / settings.iter_size
        gradient = torch.addcmul(gradient, parameters.decay_mults, weights, value=settings.weight_decay)
        if settings.type == "Adam":
            first_moment.lerp_(gradient, 1 - settings.momentum)
            second_moment = second_moments[0].lerp_(gradient.square_(), 1 - settings.momentum2)
            step = first_moment / second_moment.sqrt().add_(settings.delta)
            weights.addcmul_(step.mul_(self._learning_rate), parameters.lr_mults, value=-1)
            return
        # Unlike in PyTorch's SGD, the rate is inside the history: v = momentum * v + rate * g.
        step = gradient.mul_(self._learning_rate)
        first_moment.mul_(settings.momentum).addcmul_(step, parameters.lr_mults)
        if settings.type == "Nesterov":
            weights.sub_(first_moment, alpha=settings.momentum).addcmul_(step, parameters.lr_mults, value=-1)
        else:
            weights.sub_(first_moment)
