"""The k nearest gallery items of each query, for search, ranked lists and re-ranking."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from mscan.tools.evaluation.distances import Distances, Tile, argsort_pairs, split_into_blocks, split_into_tiles
from mscan.tools.evaluation.threads import map_on_all_cpus


@dataclass(frozen=True)
class Neighbours:
    """The result of a nearest-neighbour search.

    Attributes:
        indices: Gallery indices, nearest first, (Q, k). Ties keep the gallery's order.
        distances: Their exact distances, (Q, k).
        max_distances: Each query's largest distance to any gallery item, to float32 precision, (Q,).
    """

    indices: np.ndarray
    distances: np.ndarray
    max_distances: np.ndarray


def find_nearest_neighbours(distances: Distances, neighbour_count: int) -> Neighbours:
    """Return the ``neighbour_count`` nearest gallery items of each query, or all if the gallery is smaller."""
    query_count, gallery_size = distances.shape
    shape = query_count, min(neighbour_count, gallery_size)
    neighbours = Neighbours(np.zeros(shape, np.int64), np.full(shape, np.inf), np.full(query_count, -np.inf))
    for columns in split_into_tiles(np.arange(gallery_size)):
        merge_block = partial(_merge_block, neighbours, distances, distances.create_tile(columns), columns)
        map_on_all_cpus(merge_block, split_into_blocks(query_count, len(columns)))
    return neighbours


def _bound_kth_smallest(block: np.ndarray, k: int) -> np.ndarray | float:
    """Return an upper bound of each row's k-th smallest value, in one pass: the k-th smallest minimum of groups."""
    row_count, column_count = block.shape
    group_count = max(256, 8 * k)
    grouped_width = column_count // group_count * group_count
    minima = block[:, :grouped_width].reshape(row_count, -1, group_count).min(1) if grouped_width else block
    return np.partition(minima, k - 1)[:, k - 1] if minima.shape[1] >= k else np.inf


def _merge_block(neighbours: Neighbours, distances: Distances, tile: Tile, columns: np.ndarray, rows: slice) -> None:
    """Update ``neighbours[rows]`` in place with the gallery items of one tile."""
    block = tile.compute_block(rows)
    best_indices, best_distances = neighbours.indices[rows], neighbours.distances[rows]
    neighbour_count = best_indices.shape[1]
    neighbours.max_distances[rows] = np.maximum(neighbours.max_distances[rows], block.max(1))

    margin = 2 * tile.max_error
    thresholds = np.minimum(_bound_kth_smallest(block, neighbour_count) + margin, best_distances[:, -1] + margin)
    is_candidate = block <= thresholds.astype(np.float32)[:, None]
    candidate_rows, block_columns = np.divmod(np.flatnonzero(is_candidate), len(columns))
    candidate_columns = columns[block_columns]
    candidate_distances = distances.compute_exact(candidate_rows + rows.start, candidate_columns)

    is_filled = np.isfinite(best_distances)
    pair_rows = np.r_[np.nonzero(is_filled)[0], candidate_rows]
    pair_columns = np.r_[best_indices[is_filled], candidate_columns]
    pair_distances = np.r_[best_distances[is_filled], candidate_distances]
    order = argsort_pairs(pair_rows, pair_columns, pair_distances, distances.tie_tolerance)
    sorted_rows = pair_rows[order]
    ranks = np.arange(len(order)) - np.searchsorted(sorted_rows, sorted_rows)
    is_kept = ranks < neighbour_count
    best_indices[sorted_rows[is_kept], ranks[is_kept]] = pair_columns[order[is_kept]]
    best_distances[sorted_rows[is_kept], ranks[is_kept]] = pair_distances[order[is_kept]]
