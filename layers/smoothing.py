"""The softmax loss with label smoothing, for numpy and torch. The paper does not use it."""

from __future__ import annotations

from typing import Any

from mscan.layers.arrays import Array, create_range


def compute_smoothed_loss(scores: Array, labels: Array, smoothing: float, library: Any) -> tuple[Array, Array]:
    """Compute the cross-entropy against (1 - smoothing) * one_hot(label) + smoothing / K.

    Args:
        scores: the logits, shape (B, K).
        labels: class indices, shape (B,).
        smoothing: the probability that is spread evenly over the K classes.
        library: numpy or torch.

    Returns:
        The mean loss over the batch, and its gradient with respect to ``scores``, shape (B, K).
    """
    batch_size, class_count = scores.shape
    shifted = scores - library.amax(scores, 1)[:, None]
    log_probabilities = shifted - library.log(library.exp(shifted).sum(1))[:, None]
    label_mask = labels[:, None] == create_range(class_count, labels, library)
    targets = label_mask * (1 - smoothing) + smoothing / class_count
    loss = (targets * log_probabilities).sum() / -batch_size
    return loss, (library.exp(log_probabilities) - targets) / batch_size
