"""The ranking core against a stable sort of the whole gallery, on features with ties and near ties."""

from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mscan.tools.evaluation import distances
from mscan.tools.evaluation.distances import QuadraticDistances, normalise_features
from mscan.tools.evaluation.feature_set import FeatureSet
from mscan.tools.evaluation.neighbours import find_nearest_neighbours
from mscan.tools.evaluation.protocols import evaluate_retrieval
from mscan.tools.evaluation.ranking import GoodPairs, find_same_identity_pairs

property_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)
tile_widths = st.sampled_from([7, 2**15])


@st.composite
def draw_feature_sets(draw):
    rng = np.random.RandomState(draw(st.integers(0, 10**6)))
    gallery_size, centre_count = draw(st.integers(1, 150)), draw(st.integers(1, 40))
    noise = draw(st.sampled_from([0, 1e-7, 1e-5, 1]))
    centres = rng.randn(centre_count, 24)
    features = np.float32(centres[rng.randint(centre_count, size=gallery_size)] + noise * rng.randn(gallery_size, 24))
    gallery = FeatureSet(features, rng.randint(-1, 5, gallery_size), rng.randint(3, size=gallery_size))
    query = FeatureSet(np.float32(rng.randn(9, 24)), rng.randint(1, 6, 9), rng.randint(3, size=9))
    return query, gallery


@contextmanager
def use_small_blocks(tile_width):
    """Divide the distance matrix into several narrow tiles, or one tile into blocks of 4 rows."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distances, "TILE_WIDTH", tile_width)
        patch.setattr(distances, "ROW_BITS", 2 if tile_width > 7 else 13)
        yield


def argsort_gallery(query, gallery):
    query_points, gallery_points = (np.float64(feature_set.features) for feature_set in (query, gallery))
    query_points /= np.linalg.norm(query_points, axis=1)[:, None]
    gallery_points /= np.linalg.norm(gallery_points, axis=1)[:, None]
    return np.argsort(((query_points[:, None] - gallery_points) ** 2).sum(2), kind="stable")


def compute_reference_scores(query, gallery):
    average_precisions, first_ranks = [], []
    for order, pid, camera in zip(argsort_gallery(query, gallery), query.pids, query.cameras, strict=True):
        is_junk = (gallery.pids == -1) | ((gallery.pids == pid) & (gallery.cameras == camera))
        ranked_pids = gallery.pids[order[~is_junk[order]]]
        ranks = np.flatnonzero(ranked_pids == pid) + 1
        areas = [(hit / rank + ((hit - 1) / (rank - 1) if rank > 1 else 1)) / 2 for hit, rank in enumerate(ranks, 1)]
        average_precisions.append(np.mean(areas) if areas else np.nan)
        first_ranks.append(min(ranks, default=np.inf))
    return average_precisions, np.array(first_ranks)


@property_settings
@given(draw_feature_sets(), tile_widths)
def test_retrieval_scores_equal_a_full_sort(feature_sets, tile_width):
    with use_small_blocks(tile_width):
        scores = evaluate_retrieval(*feature_sets)
    average_precisions, first_ranks = compute_reference_scores(*feature_sets)
    np.testing.assert_allclose(scores.query_scores["mAP"], average_precisions, atol=1e-12)
    np.testing.assert_allclose(scores.cmc, [np.mean(first_ranks <= rank) for rank in range(1, 51)], atol=1e-12)
    assert np.array_equal(scores.query_scores["rank5"], first_ranks <= 5)


@property_settings
@given(draw_feature_sets(), tile_widths)
def test_nearest_neighbours_equal_a_full_sort(feature_sets, tile_width):
    query, gallery = feature_sets
    with use_small_blocks(tile_width):
        neighbours = find_nearest_neighbours(QuadraticDistances(query.features, gallery.features), 12)
    assert np.array_equal(neighbours.indices, argsort_gallery(query, gallery)[:, :12])


@property_settings
@given(draw_feature_sets(), tile_widths)
def test_counts_by_label_equal_a_full_sort(feature_sets, tile_width):
    query, gallery = feature_sets
    rows, columns = find_same_identity_pairs(query.pids, gallery.pids)
    with use_small_blocks(tile_width):
        matrix = QuadraticDistances(query.features, gallery.features)
        good_pairs = GoodPairs(matrix, query.pids, gallery.pids, rows, columns)
        actual = good_pairs.count_preceding_negatives_by_label(np.arange(len(gallery)), gallery.cameras, 3)
    ranks = np.argsort(argsort_gallery(query, gallery))
    is_preceding_negative = (ranks[rows] < ranks[rows, columns, None]) & (gallery.pids != query.pids[rows, None])
    assert np.array_equal(actual, is_preceding_negative @ np.eye(3)[gallery.cameras])


def test_nearest_neighbours_equal_a_full_sort_on_a_gallery_wide_enough_for_grouped_minima():
    rng = np.random.RandomState(1)
    query, gallery = rng.randn(5, 8), rng.randn(1500, 8)
    expected = np.argsort(-normalise_features(query) @ normalise_features(gallery).T)[:, :21]
    assert np.array_equal(find_nearest_neighbours(QuadraticDistances(query, gallery), 21).indices, expected)
