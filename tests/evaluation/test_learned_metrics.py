"""XQDA, KISSME and re-ranking."""

import numpy as np
import pytest

from mscan.tools.evaluation.distances import QuadraticDistances
from mscan.tools.evaluation.kissme import find_similar_pairs, fit_kissme
from mscan.tools.evaluation.rerank import RerankedDistances
from mscan.tools.evaluation.xqda import fit_xqda
from tests.evaluation.support import compute_dense_matrix, create_two_views
from tests.support import evaluate_features, load_golden, run_cli_expecting_error, write_features_file

METRICS = pytest.mark.parametrize("metric", ["xqda", "kissme"])


def compute_metric_distances(metric, golden):
    differences = golden["query_feat"][:, None] - golden["gallery_feat"]
    return (differences @ metric.projection) ** 2 @ metric.signs


@pytest.mark.parametrize("name", ["xqda_tall", "xqda_wide"])
def test_xqda_equals_the_official_program(name):
    golden = load_golden(name)
    metric = fit_xqda(golden["a_feat"], golden["a_pid"], golden["b_feat"], golden["b_pid"])
    assert metric.projection.shape[1] == golden["subspace_dim"]
    np.testing.assert_allclose(compute_metric_distances(metric, golden), golden["dist"], atol=1e-8)


def test_kissme_similar_pairs_equal_the_official_program():
    golden = load_golden("kissme")
    expected = np.stack([golden["pair_a"], golden["pair_b"]], 1)[golden["pair_same"].astype(bool)]
    assert np.array_equal(find_similar_pairs(golden["train_pid"], golden["train_cam"]), expected)


@pytest.mark.parametrize(("stride", "expected_key"), [(10, "dist"), (1, "dist_all_pairs")])
def test_kissme_equals_the_official_program(stride, expected_key):
    golden = load_golden("kissme")
    pairs = np.stack([golden["pair_a"], golden["pair_b"]], 1)[::stride]
    is_similar = golden["pair_same"].astype(bool)[::stride]
    metric = fit_kissme(golden["train_feat"], pairs[is_similar], pairs[~is_similar], int(golden["pca_dim"]))
    np.testing.assert_allclose(compute_metric_distances(metric, golden), golden[expected_key], atol=1e-8)


@pytest.fixture(params=["market1501", "viper"])
def noisy_path(request, tmp_path):
    """A features file in which 6 dimensions carry the identity, and 6 carry larger noise."""
    rng = np.random.RandomState(0)
    centres = np.c_[rng.randn(120, 6), np.zeros((120, 6))]

    def draw_group(pids, cameras):
        return centres[pids] + rng.randn(len(pids), 12) * np.repeat([0.15, 1.5], 6), pids, cameras

    train = draw_group(np.arange(80).repeat(6), np.tile(np.arange(6), 80))
    query, gallery = (draw_group(np.arange(80, 120), np.full(40, camera)) for camera in (0, 1))
    return write_features_file(tmp_path / "f.h5", request.param, query=query, gallery=gallery, train=train)


@METRICS
def test_learned_metric_is_deterministic(noisy_path, metric):
    assert evaluate_features(noisy_path, "--metric", metric) == evaluate_features(noisy_path, "--metric", metric)


@METRICS
def test_learned_metric_suppresses_noise_dimensions(noisy_path, metric):
    euclidean_rank1 = evaluate_features(noisy_path)["single_query"]["rank1"]
    assert evaluate_features(noisy_path, "--metric", metric)["single_query"]["rank1"] > euclidean_rank1 + 30


@METRICS
def test_learned_metric_combines_with_reranking(noisy_path, metric):
    assert evaluate_features(noisy_path, "--metric", metric, "--rerank")["single_query"]["rank5"] > 80


@METRICS
def test_learned_metric_without_a_train_group_is_rejected(tmp_path, metric):
    path = write_features_file(tmp_path / "f.h5", "market1501", **create_two_views())
    assert "--with-train" in run_cli_expecting_error("evaluate", path, "--metric", metric)


@pytest.mark.parametrize("setting_index", range(3))
def test_reranking_equals_the_official_program(setting_index):
    golden = load_golden("rerank")
    k1, k2, original_weight, expected = (golden[key][setting_index] for key in ("k1", "k2", "lam", "dist"))
    original = QuadraticDistances(golden["query_feat"], golden["gallery_feat"])
    distances = RerankedDistances(original, int(k1), int(k2), float(original_weight))
    exact_distances = compute_dense_matrix(distances)
    np.testing.assert_allclose(exact_distances, expected, atol=1e-5)
    query_count, gallery_size = distances.shape
    tile = distances.create_tile(np.arange(gallery_size))
    assert np.abs(tile.compute_block(slice(0, query_count)) - exact_distances).max() <= tile.max_error
