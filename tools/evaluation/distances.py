"""Query-gallery distances: approximate float32 blocks for screening, and exact float64 values for selected pairs.

A *row* is a query and a *column* is a gallery item of the distance matrix, which is never held as a whole.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from mscan.tools.evaluation.threads import map_on_all_cpus, split_range

TILE_WIDTH = 2**15  # gallery columns processed at a time
BLOCK_BITS = 22  # A block holds at most 2**BLOCK_BITS distances,
ROW_BITS = 13  # in at most 2**ROW_BITS rows.
_CACHE_CHUNK_SIZE = 256  # feature rows that fit in the CPU cache as float64
_THREAD_CHUNK_SIZE = 16 * _CACHE_CHUNK_SIZE


@dataclass(frozen=True)
class Tile:
    """Approximate distances from all queries to a subset of the gallery columns.

    Attributes:
        compute_block: Maps a slice of rows to their float32 distances, (rows, columns).
        max_magnitude: Upper bound of the absolute value of any distance.
        max_error: Upper bound of the difference between an approximate distance and the exact one.
    """

    compute_block: Callable[[slice], np.ndarray]
    max_magnitude: float
    max_error: float


class Distances(Protocol):
    """A lazily computed distance matrix."""

    @property
    def shape(self) -> tuple[int, int]:
        """The query count and the gallery size."""

    @property
    def tie_tolerance(self) -> float:
        """Exact distances this close differ only by float64 rounding, and count as equal."""

    def create_tile(self, columns: np.ndarray) -> Tile:
        """Prepare the approximate distances to the gallery indices ``columns``."""

    def compute_exact(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the float64 distance of each pair ``(rows[i], columns[i])``."""


@dataclass(frozen=True)
class Metric:
    """A learned metric: ``distance(x, y) = sum(signs * ((x - y) @ projection) ** 2)``.

    Attributes:
        projection: (D, K).
        signs: (K,), each -1, 0 or 1. XQDA's distances can be negative.
    """

    projection: np.ndarray
    signs: np.ndarray

    @classmethod
    def from_quadratic_form(cls, basis: np.ndarray, matrix: np.ndarray) -> Self:
        """Diagonalise ``(x - y) @ basis @ matrix @ basis.T @ (x - y)``, for ``basis`` (D, K) and ``matrix`` (K, K)."""
        eigenvalues, eigenvectors = np.linalg.eigh((matrix + matrix.T) / 2)
        return cls(basis @ eigenvectors * np.sqrt(abs(eigenvalues)), np.sign(eigenvalues))


def compute_squared_norms(features: np.ndarray) -> np.ndarray:
    """Return the squared L2 norm of each row of (N, D), as float64 (N,)."""
    return np.einsum("ij,ij->i", features, features, dtype=np.float64)


def normalise_features(features: np.ndarray) -> np.ndarray:
    """Scale each row of (N, D) to unit L2 norm. The result is float64."""
    return features / np.sqrt(compute_squared_norms(features))[:, None]


def split_into_blocks(row_count: int, column_count: int) -> list[slice]:
    """Return the row slices of the blocks of a tile that is ``column_count`` wide."""
    return split_range(row_count, min(2**ROW_BITS, 2**BLOCK_BITS // column_count))


def split_into_tiles(columns: np.ndarray) -> list[np.ndarray]:
    """Split gallery indices into arrays of at most ``TILE_WIDTH``."""
    return [columns[chunk] for chunk in split_range(len(columns), TILE_WIDTH)]


class QuadraticDistances:
    """Squared Euclidean distances, or a learned metric's, between L2-normalised features (the paper's section 4.2).

    The gallery is neither copied nor converted as a whole, so memory stays near the size of the features.

    Args:
        query: Features, (Q, D).
        gallery: Features, (G, D).
        metric: A learned metric, or None for the Euclidean one.
    """

    def __init__(self, query: np.ndarray, gallery: np.ndarray, metric: Metric | None = None) -> None:
        self.query = query
        self.gallery = gallery
        self.metric = metric
        self.shape = len(query), len(gallery)
        self.tie_tolerance = 1e-14 * (float((metric.projection**2).sum()) if metric else 1)

        # Centring changes no distance, and keeps float32 accurate for features that lie close together.
        points = self._project_features(query)
        self._origin = points.mean(0)
        self._query_points = points - self._origin
        self._query_radius = np.sqrt(compute_squared_norms(self._query_points).max())
        self._signs = metric.signs if metric else np.ones(query.shape[1])

        # With rows (|u|^2, 1, -2u) here and (1, |v|^2, v) in a tile, |u - v|^2 is a single matrix product.
        self._query_operand = np.ones((len(query), points.shape[1] + 2), np.float32)
        self._query_operand[:, 0] = self._compute_quadratic_form(self._query_points)
        self._query_operand[:, 2:] = self._query_points * (-2 * self._signs)

    def _project_features(self, features: np.ndarray) -> np.ndarray:
        points = normalise_features(features)
        return points @ self.metric.projection if self.metric else points

    def _compute_gallery_points(self, columns: np.ndarray) -> np.ndarray:
        points = self._project_features(self.gallery[columns])
        points -= self._origin
        return points

    def _compute_quadratic_form(self, points: np.ndarray) -> np.ndarray:
        return points**2 @ self._signs if self.metric else compute_squared_norms(points)

    def _fill_gallery_operand(self, operand: np.ndarray, columns: np.ndarray) -> float:
        """Write one row of ``operand`` for each column, and return the largest norm of their points."""
        radius = 0.0
        for chunk in split_range(len(columns), _CACHE_CHUNK_SIZE):
            points = self._compute_gallery_points(columns[chunk])
            operand[chunk, 0] = 1
            operand[chunk, 1] = self._compute_quadratic_form(points)
            operand[chunk, 2:] = points
            radius = max(radius, compute_squared_norms(points).max() ** 0.5)
        return radius

    def create_tile(self, columns: np.ndarray) -> Tile:
        operand = np.empty((len(columns), self._query_operand.shape[1]), np.float32)
        chunks = split_range(len(columns), _THREAD_CHUNK_SIZE)
        radii = map_on_all_cpus(lambda chunk: self._fill_gallery_operand(operand[chunk], columns[chunk]), chunks)
        max_magnitude = (self._query_radius + max(radii)) ** 2 + self.tie_tolerance
        # The worst-case error of a float32 dot product, in any order of summation.
        max_error = (operand.shape[1] + 4) * 2.0**-24 * max_magnitude + self.tie_tolerance
        return Tile(lambda rows: self._query_operand[rows] @ operand.T, max_magnitude, max_error)

    def compute_exact(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        distances = np.empty(len(rows))
        for chunk in split_range(len(rows), _CACHE_CHUNK_SIZE):
            differences = self._compute_gallery_points(columns[chunk])
            differences -= self._query_points[rows[chunk]]
            distances[chunk] = self._compute_quadratic_form(differences)
        return distances


def argsort_pairs(rows: np.ndarray, columns: np.ndarray, distances: np.ndarray, tie_tolerance: float) -> np.ndarray:
    """Order pairs by row, then distance, then column, as the official programs' stable sort does.

    Args:
        rows: The query index of each pair, (P,).
        columns: The gallery index of each pair, (P,).
        distances: The exact distance of each pair, (P,).
        tie_tolerance: Consecutive distances that differ by at most this are equal.

    Returns:
        The permutation that sorts the pairs, (P,).
    """
    order = np.lexsort((distances, rows))
    starts_tie_group = (np.diff(distances[order]) > tie_tolerance) | (np.diff(rows[order]) > 0)
    tie_groups = np.zeros(len(order), np.int64)
    np.cumsum(starts_tie_group, out=tie_groups[1:])
    return order[np.argsort(tie_groups << 32 | columns[order], kind="stable")]
