"""Each protocol against the outputs of its benchmark's official program, or against enumeration."""

import itertools

import numpy as np
import pytest

from mscan.tools.api import score
from mscan.tools.evaluation.distances import QuadraticDistances, normalise_features
from mscan.tools.evaluation.feature_set import FeatureSet
from mscan.tools.evaluation.scores import compute_retrieval_scores, compute_single_shot_scores
from mscan.tools.extraction.tracklets import pool_tracklets
from tests.evaluation.support import compute_dense_matrix, get_golden_group
from tests.support import evaluate_features, load_golden, run_cli, write_features_file

POOLINGS = pytest.mark.parametrize(("pooling", "golden_suffix"), [("mean", "avg"), ("max", "max")])


def assert_scores_equal(actual, expected_cmc, expected_map):
    length = min(len(expected_cmc), 50)
    np.testing.assert_allclose(actual["cmc"][:length], 100 * expected_cmc[:length], atol=1e-6)
    expected = 100 * np.r_[expected_cmc[0], expected_cmc[4], expected_map]
    assert (actual["rank1"], actual["rank5"], actual["mAP"]) == pytest.approx(expected, abs=1e-6)


@pytest.fixture
def market_golden():
    return load_golden("market_single") | load_golden("market_multi")


@pytest.fixture
def market_path(tmp_path, market_golden):
    prefixes = {"query": "query", "gallery": "gallery", "multi_query": "gt"}
    groups = {name: get_golden_group(market_golden, prefix) for name, prefix in prefixes.items()}
    return write_features_file(tmp_path / "market.h5", "market1501", **groups)


def test_market_distances_and_per_query_ap_equal_the_official_program(market_golden):
    query, gallery = (FeatureSet(*get_golden_group(market_golden, name)) for name in ("query", "gallery"))
    distances = QuadraticDistances(query.features, gallery.features)
    scores = compute_retrieval_scores(distances, query, gallery, len(market_golden["cmc"]))
    np.testing.assert_allclose(compute_dense_matrix(distances), market_golden["dist_squared"], atol=1e-8)
    np.testing.assert_allclose(scores.query_scores["mAP"], market_golden["ap"], atol=1e-8)
    np.testing.assert_allclose(scores.cmc, market_golden["cmc"], atol=1e-8)


def test_market_single_query_equals_the_official_program(market_path, market_golden):
    assert_scores_equal(evaluate_features(market_path)["single_query"], market_golden["cmc"], market_golden["map"])
    assert f"{100 * market_golden['map']:.2f}" in run_cli("evaluate", market_path)


def test_unmatched_queries_are_reported(market_path, market_golden, capsys):
    run_cli("evaluate", market_path)
    assert f"2 of {len(market_golden['query_pid'])} queries have no match, and score 0" in capsys.readouterr().err


@POOLINGS
def test_market_multiple_query_equals_the_official_program(market_path, market_golden, pooling, golden_suffix):
    actual = evaluate_features(market_path, "--pooling", pooling)["multi_query"]
    assert_scores_equal(actual, market_golden[f"cmc_{golden_suffix}"], market_golden[f"map_{golden_suffix}"])


def pool_mars_tracklets(golden, pooling):
    first_frames, last_frames, pids, cameras = golden["tracks"].T.astype(int)
    batches = pool_tracklets(np.array_split(golden["frame_feat"], 97), last_frames - first_frames + 1, pooling)
    return np.vstack(list(batches)), pids, cameras


def evaluate_mars(directory, golden, pooling="mean", query_key="query_idx"):
    gallery = pool_mars_tracklets(golden, pooling)
    query_indices = golden[query_key].ravel().astype(int) - 1
    query = [values[query_indices] for values in gallery]
    return evaluate_features(write_features_file(directory / "mars.h5", "mars", query=query, gallery=gallery))


@POOLINGS
def test_mars_tracklet_features_equal_the_official_program(pooling, golden_suffix):
    golden = load_golden("mars")
    features = pool_mars_tracklets(golden, pooling)[0]
    np.testing.assert_allclose(normalise_features(features), golden[f"tracklet_feat_{golden_suffix}"], atol=1e-8)


@POOLINGS
def test_mars_single_query_equals_the_official_program(tmp_path, pooling, golden_suffix):
    golden = load_golden("mars")
    actual = evaluate_mars(tmp_path, golden, pooling)["single_query"]
    assert_scores_equal(actual, golden[f"cmc_{golden_suffix}"], golden[f"map_{golden_suffix}"])


def test_mars_multiple_query_equals_the_authors_program(tmp_path):
    golden = load_golden("mars")
    assert_scores_equal(evaluate_mars(tmp_path, golden)["multi_query"], golden["cmc_avg_mq"], golden["map_avg_mq"])


def test_mars_unmatched_query_stays_in_the_denominator(tmp_path):
    golden = load_golden("mars")
    actual = evaluate_mars(tmp_path, golden, query_key="query_idx_unmatched")["single_query"]
    assert actual["unmatched"] == 1
    assert actual["rank5"] == pytest.approx(100 * golden["cmc_avg_unmatched"][4])


def test_cuhk03_single_shot_is_the_mean_over_every_gallery(tmp_path):
    golden = load_golden("cuhk03_single_shot")
    query, gallery = ([golden[key][golden["view"] == view] for key in ("feat", "pid", "view")] for view in (1, 2))
    actual = evaluate_features(write_features_file(tmp_path / "f.h5", "cuhk03", query=query, gallery=gallery))
    for query_mode, key in (("single_query", "cmc_probe_view1"), ("swapped_views", "cmc_probe_view2")):
        np.testing.assert_allclose(actual[query_mode]["cmc"][: len(golden[key])], 100 * golden[key], atol=1e-6)


@pytest.mark.parametrize("identities_per_pass", [1, 64])
def test_single_shot_equals_enumeration_with_single_images_and_an_unmatched_probe(monkeypatch, identities_per_pass):
    monkeypatch.setattr("mscan.tools.evaluation.scores._IDENTITIES_PER_PASS", identities_per_pass)
    rng = np.random.RandomState(0)
    gallery = FeatureSet(rng.randn(8, 3), np.array([1, 2, 2, 3, 4, 4, 4, 5]), np.zeros(8))
    query = FeatureSet(rng.randn(6, 3), np.array([1, 2, 3, 4, 4, 9]), np.ones(6))
    similarities = normalise_features(query.features[:5]) @ normalise_features(gallery.features).T
    preceding_counts = []
    for drawn_indices in itertools.product(*(np.flatnonzero(gallery.pids == pid) for pid in range(1, 6))):
        drawn_similarities = similarities[:, drawn_indices]
        true_similarities = drawn_similarities[np.arange(5), query.pids[:5] - 1]
        preceding_counts.append((drawn_similarities > true_similarities[:, None]).sum(1))
    preceding_counts = np.array(preceding_counts)

    scores = compute_single_shot_scores(QuadraticDistances(query.features, gallery.features), query, gallery, 5)
    np.testing.assert_allclose(scores.cmc, [np.mean(preceding_counts <= k) for k in range(5)])
    np.testing.assert_allclose(scores.query_scores["rank1"][:5], np.mean(preceding_counts == 0, 0), atol=1e-12)
    assert scores.unmatched_count == 1
    assert scores.query_weights.tolist() == [1, 1, 1, 1, 1, 0]


def test_splits_are_averaged_and_each_tests_only_its_identities(tmp_path):
    gallery_features = np.eye(4)[[1, 0, 2, 3]] + 0.1 * np.eye(4)  # Identities 1 and 2 are confused with each other.
    groups = {"query": (np.eye(4), [1, 2, 3, 4], [1] * 4), "gallery": (gallery_features, [1, 2, 3, 4], [2] * 4)}
    path = write_features_file(tmp_path / "f.h5", "viper", [[1, 2], [1, 3], [2, 4]], **groups)
    actual = evaluate_features(path)["single_query"]
    assert actual["rank1"] == pytest.approx(200 / 3)
    assert [split["rank1"] for split in actual["splits"]] == [0, 100, 100]


def test_api_score_returns_both_kinds_of_ap():
    actual = score([[1, 0]], [[1, 0.1], [1, 0.5], [0, 1]], ["ana"], ["bo", "ana", "bo"])
    assert (actual["rank1"], actual["rank5"], actual["mAP"], actual["mAP_non_interpolated"]) == (0, 100, 25, 50)
