"""Standard deviations over splits, and percentile bootstrap intervals over query identities. All are in percent.

The queries of one identity are correlated, so the bootstrap resamples identities, each with all its queries. The
gallery and the model stay fixed. docs/evaluation.md lists what the intervals do not cover.
"""

from typing import NamedTuple

import numpy as np

from mscan.data_prep.errors import MscanError
from mscan.tools.evaluation.scores import Scores
from mscan.tools.evaluation.threads import split_range

RESAMPLE_COUNT = 2000
_DRAWS_PER_CHUNK = 2**16  # The counts of one chunk of resamples stay in the CPU cache.


class Interval(NamedTuple):
    """A 95% confidence interval."""

    low: float
    high: float


def format_interval(interval: Interval, signed: bool = False) -> str:
    """Return ``[74.10, 78.30]``, or ``[+0.20, +1.90]`` if ``signed``."""
    number_format = "+.2f" if signed else ".2f"
    return f"[{interval.low:{number_format}}, {interval.high:{number_format}}]"


def compute_standard_deviations(scores: Scores) -> dict[str, float]:
    """Return the sample standard deviation of each score over ``scores.splits``. Empty if there is one split."""
    if not scores.splits:
        return {}
    return {
        key: float(np.std([split.get_percentage(key) for split in scores.splits], ddof=1)) for key in scores.score_keys
    }


def compute_intervals(scores: Scores, seed: int = 1) -> dict[str, Interval]:
    """Compute the 95% bootstrap interval of each score.

    Args:
        scores: Scores on one split or a mean over several. An identity is drawn for all the splits that test it.
        seed: The seed of the resamples.

    Returns:
        An interval for each key of ``scores.score_keys``. Empty if fewer than 2 identities have a scored query.
    """
    return _compute_percentiles(scores.score_keys, _resample_scores(scores, seed))


def compute_paired_intervals(baseline: Scores, other: Scores, seed: int = 1) -> dict[str, Interval]:
    """Compute the 95% bootstrap interval of each difference ``other - baseline``.

    Both are scored on the same resamples, so the difficulty of an identity cancels where it affects both alike.

    Args:
        baseline: The scores to subtract.
        other: Scores of the same queries under the same protocol, in any row order.
        seed: The seed of the resamples.

    Returns:
        An interval for each key of ``baseline.score_keys``. Empty if fewer than 2 identities have a scored query.

    Raises:
        MscanError: If the query identities or the score keys differ.
    """
    if baseline.score_keys != other.score_keys:
        raise MscanError("paired intervals need scores of one protocol; only one of the two has mAP")
    if not np.array_equal(np.sort(baseline.query_pids), np.sort(other.query_pids)):
        raise MscanError(
            "paired intervals need the same queries; the identities of the "
            f"{baseline.query_count:,} and the {other.query_count:,} queries differ"
        )
    return _compute_percentiles(baseline.score_keys, _resample_scores(other, seed) - _resample_scores(baseline, seed))


def _resample_scores(scores: Scores, seed: int) -> np.ndarray:
    """Return each score on each resample, (RESAMPLE_COUNT, keys). A row is NaN where no score is defined.

    The resamples depend only on ``seed`` and on the set of query identities, which is what pairs two calls.
    """
    identities, labels = np.unique(scores.query_pids, return_inverse=True)
    identity_count = len(identities)
    weighted_values = [scores.query_weights * np.nan_to_num(values) for values in scores.query_scores.values()]
    identity_sums = np.stack([np.bincount(labels, values) for values in (scores.query_weights, *weighted_values)], 1)
    if np.count_nonzero(identity_sums[:, 0]) < 2:
        return np.full((RESAMPLE_COUNT, len(weighted_values)), np.nan)

    rng = np.random.default_rng(seed)
    resampled_sums = np.empty((RESAMPLE_COUNT, identity_sums.shape[1]))
    for chunk in split_range(RESAMPLE_COUNT, max(1, _DRAWS_PER_CHUNK // identity_count)):
        chunk_size = chunk.stop - chunk.start
        drawn_labels = rng.integers(identity_count, size=(chunk_size, identity_count))
        drawn_labels += identity_count * np.arange(chunk_size)[:, None]  # One bincount then serves the whole chunk.
        draw_counts = np.bincount(drawn_labels.ravel(), minlength=drawn_labels.size).reshape(drawn_labels.shape)
        resampled_sums[chunk] = draw_counts.astype(float) @ identity_sums
    with np.errstate(invalid="ignore"):  # A resample may hold only excluded queries.
        return 100 * (resampled_sums[:, 1:] / resampled_sums[:, :1])


def _compute_percentiles(keys: list[str], resampled_values: np.ndarray) -> dict[str, Interval]:
    sorted_values = np.sort(resampled_values[~np.isnan(resampled_values[:, 0])], 0)
    if not len(sorted_values):
        return {}
    tail_count = len(sorted_values) // 40  # 2.5% on each side
    lows, highs = sorted_values[[tail_count, -1 - tail_count]].tolist()
    return {key: Interval(low, high) for key, low, high in zip(keys, lows, highs, strict=True)}
