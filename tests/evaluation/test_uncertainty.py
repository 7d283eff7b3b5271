"""Bootstrap intervals and standard deviations, against closed forms."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from mscan.data_prep.errors import MscanError
from mscan.tools.evaluation.scores import Scores, average_splits
from mscan.tools.evaluation.uncertainty import (
    Interval,
    compute_intervals,
    compute_paired_intervals,
    compute_standard_deviations,
    format_interval,
)

HITS = np.arange(400) < 240


def create_scores(rank1_values, pids=None, weights=None):
    values = np.asarray(rank1_values, float)
    pids = np.arange(len(values)) if pids is None else np.asarray(pids)
    weights = np.ones(len(values)) if weights is None else np.asarray(weights, float)
    return Scores(np.array([np.average(values, weights=weights)]), 0, pids, weights, {"rank1": values})


def test_interval_of_independent_queries_equals_the_binomial_quantiles():
    expected = 100 * np.array(stats.binom.interval(0.95, 400, 0.6)) / 400
    assert compute_intervals(create_scores(HITS))["rank1"] == pytest.approx(expected, abs=0.3)


def test_repeating_the_queries_of_each_identity_does_not_narrow_the_interval():
    repeated_scores = create_scores(HITS.repeat(5), np.arange(400).repeat(5))
    assert compute_intervals(repeated_scores)["rank1"] == pytest.approx(compute_intervals(create_scores(HITS))["rank1"])


def test_repeating_a_split_does_not_narrow_the_interval():
    scores = create_scores(HITS)
    assert compute_intervals(average_splits([scores] * 4))["rank1"] == pytest.approx(compute_intervals(scores)["rank1"])


def test_interval_depends_only_on_the_seed():
    scores = create_scores(np.random.default_rng(0).random(50))
    assert compute_intervals(scores, seed=3) == compute_intervals(scores, seed=3) != compute_intervals(scores, seed=4)


def test_excluded_queries_do_not_count():
    scores = create_scores([1, 1, 0, 0], weights=[1, 1, 0, 0])
    assert compute_intervals(scores) == {"rank1": (100, 100)}


def test_undefined_ap_counts_as_zero():
    scores = create_scores(HITS)
    scores.query_scores["mAP"] = np.where(HITS, 1, np.nan)
    intervals = compute_intervals(scores)
    assert intervals["mAP"] == intervals["rank1"]


def test_one_identity_has_no_interval():
    scores = create_scores([1, 0, 1], pids=[7, 7, 7])
    assert compute_intervals(scores) == compute_paired_intervals(scores, scores) == {}


def test_paired_interval_depends_only_on_the_discordant_queries():
    improved_hits = np.arange(400) < 260
    expected = 100 * np.array(stats.binom.interval(0.95, 400, 0.05)) / 400
    actual = compute_paired_intervals(create_scores(HITS), create_scores(improved_hits))["rank1"]
    assert actual == pytest.approx(expected, abs=0.3)


def test_paired_interval_ignores_the_row_order():
    order = np.random.default_rng(0).permutation(400)
    assert compute_paired_intervals(create_scores(HITS), create_scores(HITS[order], order)) == {"rank1": (0, 0)}


def test_paired_interval_rejects_other_identities():
    scores = create_scores(HITS)
    with pytest.raises(MscanError, match="need the same queries"):
        compute_paired_intervals(scores, replace(scores, query_pids=scores.query_pids + 1))


def test_splits_of_several_files_are_pooled_with_equal_weight():
    first_file = average_splits([create_scores([1, 0]), create_scores([1, 1, 1, 1])])
    pooled_scores = average_splits([first_file, create_scores([0])])
    assert pooled_scores.get_percentage("rank1") == 50
    assert np.average(pooled_scores.query_scores["rank1"], weights=pooled_scores.query_weights) == 0.5
    assert compute_standard_deviations(pooled_scores) == {"rank1": 50}


def test_one_split_has_no_standard_deviation():
    assert compute_standard_deviations(average_splits([create_scores(HITS)])) == {}


def test_interval_is_formatted_with_optional_signs():
    assert format_interval(Interval(74.1, 78.304)) == "[74.10, 78.30]"
    assert format_interval(Interval(-0.2, 1.9), signed=True) == "[-0.20, +1.90]"
