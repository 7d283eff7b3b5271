"""Pools the features of each tracklet's frames, as a stream."""

from collections.abc import Iterable, Iterator

import numpy as np


def pool_tracklets(batches: Iterable[np.ndarray], lengths: np.ndarray, pooling: str) -> Iterator[np.ndarray]:
    """Convert batches of frames into batches of tracklets.

    Args:
        batches: Unnormalised rows (n, D) of consecutive frames. A tracklet may span several batches.
        lengths: The frame count of each tracklet, shape (T,). A single image is a tracklet of length 1.
        pooling: "mean" or "max".

    Yields:
        The rows (t, D) of the tracklets that each batch completes.
    """
    frame_ends = np.cumsum(lengths)
    pooled_count = 0
    pooled_frame_count = 0
    pending_batches: list[np.ndarray] = []
    for batch in batches:
        pending_batches.append(batch)
        received_frame_count = pooled_frame_count + sum(map(len, pending_batches))
        complete_count = int(np.searchsorted(frame_ends, received_frame_count, "right"))
        if complete_count == pooled_count:
            continue
        new_lengths = lengths[pooled_count:complete_count]
        frames, remainder = np.split(np.concatenate(pending_batches), [new_lengths.sum()])
        start_indices = np.cumsum(new_lengths) - new_lengths
        if pooling == "max":
            yield np.maximum.reduceat(frames, start_indices)
        else:
            yield np.add.reduceat(frames, start_indices, dtype=np.float64) / new_lengths[:, None]
        pending_batches = [remainder]
        pooled_count = complete_count
        pooled_frame_count += len(frames)
