"""k-reciprocal re-ranking (Zhong et al., CVPR 2017), on sparse matrices. The MSCAN paper does not use it."""

import numpy as np
from scipy import sparse

from mscan.tools.evaluation.distances import QuadraticDistances, Tile
from mscan.tools.evaluation.neighbours import find_nearest_neighbours
from mscan.tools.evaluation.threads import map_on_all_cpus, split_range

_QUERIES_PER_THREAD = 256


def _build_neighbour_matrix(neighbour_indices: np.ndarray, k: int) -> sparse.csr_matrix:
    """Return the (N, N) indicator of each item's k nearest neighbours, from their sorted indices (N, >= k)."""
    columns = neighbour_indices[:, :k]
    item_count = len(columns)
    row_pointers = np.arange(item_count + 1) * columns.shape[1]
    return sparse.csr_matrix((np.ones(columns.size), columns.flatten(), row_pointers), shape=(item_count, item_count))


def _find_reciprocal_sets(neighbour_indices: np.ndarray, k: int) -> sparse.csr_matrix:
    """Return the (N, N) indicator of the pairs that are among each other's k nearest neighbours."""
    is_neighbour = _build_neighbour_matrix(neighbour_indices, k)
    return is_neighbour.multiply(is_neighbour.T).tocsr()


def _find_expanded_sets(neighbour_indices: np.ndarray, k1: int) -> sparse.coo_matrix:
    """Join each k1-reciprocal set with those of its members' half-size sets that lie over two thirds inside it."""
    sets = _find_reciprocal_sets(neighbour_indices, k1 + 1)
    half_sets = _find_reciprocal_sets(neighbour_indices, k1 // 2 + 1)
    overlaps = (sets @ half_sets.T).multiply(sets).tocsr()
    half_set_sizes = np.diff(half_sets.indptr)
    overlaps.data = (3 * overlaps.data > 2 * half_set_sizes[overlaps.indices]).astype(float)
    expanded_sets = sets + overlaps @ half_sets
    expanded_sets.eliminate_zeros()
    return expanded_sets.tocoo()


def _compute_intersections(query_weights: sparse.csr_matrix, gallery_weights: sparse.csr_matrix) -> sparse.csr_matrix:
    """Return the sum over t of ``min(query_weights[q, t], gallery_weights[t, g])``, as (Q, G)."""
    minima = gallery_weights[query_weights.indices]
    minima.data = np.minimum(minima.data, np.repeat(query_weights.data, np.diff(minima.indptr)))
    entry_count = query_weights.nnz
    summation_matrix = sparse.csr_matrix(
        (np.ones(entry_count), np.arange(entry_count), query_weights.indptr), (query_weights.shape[0], entry_count)
    )
    return summation_matrix @ minima


def _encode_neighbourhoods(original: QuadraticDistances, k1: int, k2: int) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Return the k-reciprocal feature (N, N) and largest distance (N,) of the N queries and gallery items."""
    all_features = np.vstack([original.query, original.gallery])
    distances = QuadraticDistances(all_features, all_features, original.metric)
    neighbours = find_nearest_neighbours(distances, max(k1 + 1, k2))
    # The largest distance is 0 if all features are equal.
    max_distances = np.maximum(neighbours.max_distances, 1e6 * distances.tie_tolerance)
    members = _find_expanded_sets(neighbours.indices, k1)
    members.data = np.exp(-distances.compute_exact(members.row, members.col) / max_distances[members.row])
    members.data /= np.bincount(members.row, members.data)[members.row]
    weights = members.tocsr()
    if k2 != 1:  # local query expansion
        weights = _build_neighbour_matrix(neighbours.indices, k2) @ weights / min(k2, len(all_features))
    return weights, max_distances


class RerankedDistances:
    """``(1 - lambda) * Jaccard distance + lambda * original distance``.

    The Jaccard distance is 1 for all but a few pairs, so only the similarity of those pairs is stored.

    Args:
        original: The distances to re-rank. Each query's are divided by its largest one.
        k1: The size of the reciprocal neighbourhoods.
        k2: The number of neighbours in the local query expansion.
        original_weight: Zhong et al.'s lambda.
    """

    def __init__(self, original: QuadraticDistances, k1: int = 20, k2: int = 6, original_weight: float = 0.3) -> None:
        self.shape = original.shape
        self._original = original
        self._jaccard_weight = 1 - original_weight
        query_count = original.shape[0]
        weights, max_distances = _encode_neighbourhoods(original, k1, k2)
        gallery_weights = weights[query_count:].T.tocsr()
        query_chunks = [weights[chunk] for chunk in split_range(query_count, _QUERIES_PER_THREAD)]
        intersections = map_on_all_cpus(lambda chunk: _compute_intersections(chunk, gallery_weights), query_chunks)
        self._similarities = sparse.vstack(intersections, "csr")
        self._similarities.sort_indices()
        self._similarities.data *= self._jaccard_weight / (
            2 - self._similarities.data
        )  # The union is 2 - intersection.
        self._scales = original_weight / max_distances[:query_count]
        self.tie_tolerance = 1e-14 + original.tie_tolerance * self._scales.max()

    def create_tile(self, columns: np.ndarray) -> Tile:
        original_tile = self._original.create_tile(columns)

        def compute_block(rows: slice) -> np.ndarray:
            block = original_tile.compute_block(rows)
            block *= self._scales[rows, None].astype(np.float32)
            block += np.float32(self._jaccard_weight)
            similarities = self._similarities[rows][:, columns].tocoo()
            block[similarities.row, similarities.col] -= similarities.data
            return block

        max_scale = self._scales.max()
        max_magnitude = original_tile.max_magnitude * max_scale + 1
        max_error = original_tile.max_error * max_scale + 2.0**-21 * max_magnitude + self.tie_tolerance
        return Tile(compute_block, max_magnitude, max_error)

    def compute_exact(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        similarities = np.asarray(self._similarities[rows, columns]).ravel() if len(rows) else 0
        return self._original.compute_exact(rows, columns) * self._scales[rows] + self._jaccard_weight - similarities
