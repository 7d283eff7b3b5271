"""CMC and mAP: the retrieval protocol of Market-1501 and MARS, and the single-shot protocol of CUHK03 and VIPeR."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mscan.data_prep.dataset import JUNK
from mscan.tools.evaluation.distances import Distances
from mscan.tools.evaluation.feature_set import FeatureSet
from mscan.tools.evaluation.labels import RANK_BY_KEY, RANKS
from mscan.tools.evaluation.ranking import GoodPairs, find_same_identity_pairs
from mscan.tools.evaluation.threads import split_range

CMC_LENGTH = 50
_IDENTITIES_PER_PASS = 64  # bounds the memory of the single-shot protocol


@dataclass(frozen=True)
class Scores:
    """The scores of Q queries, as fractions. Each score is the weighted mean of its per-query values.

    Attributes:
        cmc: ``cmc[k - 1]`` is the score at rank k.
        unmatched_count: The number of queries without a good gallery item.
        query_pids: (Q,).
        query_weights: (Q,). 0 for a query that the protocol excludes.
        query_scores: The (Q,) values of each score, by JSON key. The AP of an unmatched query is NaN, and counts as 0.
            The single-shot protocol has no AP.
        splits: The scores of each split, if these are a mean over several. Q then counts the queries of every split.
    """

    cmc: np.ndarray
    unmatched_count: int
    query_pids: np.ndarray
    query_weights: np.ndarray
    query_scores: dict[str, np.ndarray]
    splits: tuple[Scores, ...] = ()

    @property
    def query_count(self) -> int:
        return len(self.query_pids)

    @property
    def score_keys(self) -> list[str]:
        return list(self.query_scores)

    def get_percentage(self, key: str) -> float:
        """Return one of the scores in ``score_keys``, in percent."""
        if key in RANK_BY_KEY:
            return 100 * float(self.cmc[RANK_BY_KEY[key] - 1])
        if self.splits:
            return float(np.mean([split.get_percentage(key) for split in self.splits]))
        return 100 * float(np.nansum(self.query_scores[key])) / self.query_count

    def to_percentages(self) -> dict[str, Any]:
        """Return all scores and the CMC curve in percent, and the query counts, under their JSON keys."""
        percentages: dict[str, Any] = {key: self.get_percentage(key) for key in self.score_keys}
        counts = {"queries": self.query_count, "unmatched": self.unmatched_count}
        return percentages | counts | {"cmc": (100 * self.cmc).tolist()}


def average_splits(scores_list: Sequence[Scores]) -> Scores:
    """Return the mean over splits, each with equal weight. An element that is a mean contributes all its splits."""
    if len(scores_list) == 1:
        return scores_list[0]
    splits = tuple(split for scores in scores_list for split in scores.splits or [scores])
    return Scores(
        cmc=np.mean([split.cmc for split in splits], 0),
        unmatched_count=sum(split.unmatched_count for split in splits),
        query_pids=np.concatenate([split.query_pids for split in splits]),
        query_weights=np.concatenate([split.query_weights / max(split.query_weights.sum(), 1) for split in splits]),
        query_scores={
            key: np.concatenate([split.query_scores[key] for split in splits]) for key in splits[0].score_keys
        },
        splits=splits,
    )


def compute_retrieval_scores(
    distances: Distances, query: FeatureSet, gallery: FeatureSet, cmc_length: int = CMC_LENGTH
) -> Scores:
    """Compute CMC and mAP as the official programs of Market-1501 and MARS do.

    A gallery item is good if it has the query's identity and another camera. It is junk, and skipped, if it has the
    query's identity and camera, or identity -1. A query without a good item scores 0 and stays in the denominator.

    Args:
        distances: The (Q, G) distance matrix.
        query: The pids and cameras of its rows.
        gallery: The pids and cameras of its columns.
        cmc_length: The highest rank of the CMC curve.

    Returns:
        Scores with ``mAP``, by the programs' trapezoid rule, and ``mAP_non_interpolated``.
    """
    query_count = len(query)
    non_junk_columns = np.flatnonzero(gallery.pids != JUNK)
    rows, non_junk_indices = find_same_identity_pairs(query.pids, gallery.pids[non_junk_columns])
    columns = non_junk_columns[non_junk_indices]
    is_good = query.cameras[rows] != gallery.cameras[columns]
    rows, columns = rows[is_good], columns[is_good]
    good_pairs = GoodPairs(distances, query.pids, gallery.pids, rows, columns)
    negative_counts = good_pairs.count_preceding_negatives(non_junk_columns)

    # A query's i-th good item has rank i + the number of negatives that precede it.
    hit_counts = np.arange(len(rows)) - np.searchsorted(rows, rows) + 1
    ranks = negative_counts[np.lexsort((negative_counts, rows))] + hit_counts
    precisions = hit_counts / ranks
    previous_precisions = np.where(ranks == 1, 1, (hit_counts - 1) / np.maximum(ranks - 1, 1))
    good_counts = np.bincount(rows, minlength=query_count)
    ap_denominators = np.where(good_counts, good_counts, np.nan)

    is_first_hit = hit_counts == 1
    first_ranks = np.full(query_count, np.inf)
    first_ranks[rows[is_first_hit]] = ranks[is_first_hit]
    query_scores = {key: (first_ranks <= rank).astype(float) for key, rank in RANK_BY_KEY.items()}
    query_scores["mAP"] = np.bincount(rows, (precisions + previous_precisions) / 2, query_count) / ap_denominators
    query_scores["mAP_non_interpolated"] = np.bincount(rows, precisions, query_count) / ap_denominators
    cmc = np.cumsum(np.bincount(ranks[is_first_hit] - 1, minlength=cmc_length)[:cmc_length]) / query_count
    return Scores(cmc, int((good_counts == 0).sum()), query.pids, np.ones(query_count), query_scores)


def _iterate_preceding_fractions(
    good_pairs: GoodPairs, labels: np.ndarray, image_counts: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield, for each identity with several gallery images, the fraction of them that precedes each good pair, (P,)."""
    multi_image_labels = np.flatnonzero(image_counts > 1)
    for chunk in split_range(len(multi_image_labels), _IDENTITIES_PER_PASS):
        chunk_labels = multi_image_labels[chunk]
        columns = np.flatnonzero(np.isin(labels, chunk_labels))
        indices_in_chunk = np.searchsorted(chunk_labels, labels)
        counts = good_pairs.count_preceding_negatives_by_label(columns, indices_in_chunk, len(chunk_labels))
        yield from np.ascontiguousarray(counts.T) / image_counts[chunk_labels, None]


def compute_single_shot_scores(
    distances: Distances, query: FeatureSet, gallery: FeatureSet, cmc_length: int = CMC_LENGTH
) -> Scores:
    """Compute the exact mean CMC over every gallery that holds one image of each identity.

    Another identity precedes a true image with the probability that its drawn image does, so a rank is a sum of
    independent Bernoulli variables. As in the usual programs, a probe without a true image is excluded.

    Args:
        distances: The (Q, G) distance matrix.
        query: The pids of its rows, the probes.
        gallery: The pids of its columns, from which the galleries are drawn.
        cmc_length: The highest rank of the CMC curve.

    Returns:
        Scores without AP.
    """
    query_count = len(query)
    rows, columns = find_same_identity_pairs(query.pids, gallery.pids)
    good_pairs = GoodPairs(distances, query.pids, gallery.pids, rows, columns)
    _, labels, image_counts = np.unique(gallery.pids, return_inverse=True, return_counts=True)

    # rank_probabilities[p, k] is the probability that exactly k identities precede good pair p.
    single_image_counts = good_pairs.count_preceding_negatives(np.flatnonzero(image_counts[labels] == 1))
    rank_probabilities = (single_image_counts[:, None] == np.arange(cmc_length)).astype(float)
    for fractions in _iterate_preceding_fractions(good_pairs, labels, image_counts):
        pair_indices = np.flatnonzero(fractions)
        shifted_probabilities = rank_probabilities[pair_indices] * fractions[pair_indices, None]
        rank_probabilities[pair_indices] -= shifted_probabilities
        rank_probabilities[pair_indices, 1:] += shifted_probabilities[:, :-1]

    true_image_counts = np.bincount(rows, minlength=query_count)
    matched_count = int(np.count_nonzero(true_image_counts))
    pair_weights = 1 / true_image_counts[rows]
    cmc = np.cumsum(pair_weights @ rank_probabilities) / max(matched_count, 1)
    pair_scores = rank_probabilities @ (np.arange(cmc_length)[:, None] < RANKS).astype(float)
    query_scores = {
        key: np.bincount(rows, pair_weights * values, query_count)
        for key, values in zip(RANK_BY_KEY, pair_scores.T, strict=True)
    }
    return Scores(cmc, query_count - matched_count, query.pids, (true_image_counts > 0).astype(float), query_scores)
