"""KISSME (Koestinger et al., CVPR 2012), as the MARS evaluation program runs it."""

import numpy as np

from mscan.data_prep.errors import MscanError
from mscan.tools.evaluation.distances import Metric
from mscan.tools.evaluation.ranking import find_same_identity_pairs

_DEFAULT_PCA_DIMENSION = 200
_MIN_DRAW_COUNT = 150_000
_PAIR_STRIDE = 10
_MIN_PAIRS_PER_DIMENSION = 5


def find_similar_pairs(pids: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """Return every index pair i < j with equal pids and different cameras, sorted by pid, as (P, 2)."""
    indices_a, indices_b = find_same_identity_pairs(pids, pids)
    is_kept = (indices_a < indices_b) & (cameras[indices_a] != cameras[indices_b])
    pairs = np.stack([indices_a[is_kept], indices_b[is_kept]], 1)
    return pairs[np.argsort(pids[pairs[:, 0]], kind="stable")]


def _compute_precision_matrix(points: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the inverse covariance (K, K) of the differences within ``pairs`` (P, 2) of ``points`` (N, K)."""
    differences = points[pairs[:, 0]] - points[pairs[:, 1]]
    covariance = differences.T @ differences / len(pairs)
    dimension = len(covariance)
    if not dimension or np.linalg.matrix_rank(covariance, hermitian=True) < dimension:
        raise MscanError(f"KISSME's {len(pairs):,} pairs do not span {dimension} dimensions; lower --pca-dim")
    return np.linalg.inv(covariance)


def fit_kissme(
    features: np.ndarray, similar_pairs: np.ndarray, dissimilar_pairs: np.ndarray, pca_dimension: int
) -> Metric:
    """Fit KISSME to given pairs, after a PCA.

    Args:
        features: (N, D).
        similar_pairs: Index pairs of one identity, (P, 2).
        dissimilar_pairs: Index pairs of two identities, (P', 2).
        pca_dimension: The maximum number of principal components.

    Returns:
        The difference of the two precision matrices, projected onto the positive definite matrices.
    """
    centred = features - features.mean(0)
    variances, axes = np.linalg.eigh(centred.T @ centred)
    basis = axes[:, variances > 1e-10 * variances[-1]][:, -pca_dimension:]
    points = centred @ basis
    matrix = _compute_precision_matrix(points, similar_pairs) - _compute_precision_matrix(points, dissimilar_pairs)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    if eigenvalues[0] <= 0:
        eigenvalues[eigenvalues <= 1e-10] = 1e-6
    return Metric.from_quadratic_form(basis @ eigenvectors, np.diag(eigenvalues))


def learn_kissme(
    features: np.ndarray, pids: np.ndarray, cameras: np.ndarray, rng: np.random.RandomState, pca_dimension: int | None
) -> Metric:
    """Draw as many dissimilar pairs as there are similar ones, and fit KISSME to them.

    The program was written for MARS: it keeps every tenth pair and 200 dimensions. On a small training set that
    gives singular covariances, so there all pairs are kept, with at most one dimension for every five pairs.

    Args:
        features: L2-normalised training features, (N, D).
        pids: (N,).
        cameras: (N,).
        rng: The source of the dissimilar pairs.
        pca_dimension: The maximum number of principal components, or None for the rule above.
    """
    similar_pairs = find_similar_pairs(pids, cameras)
    drawn_indices = rng.randint(len(pids), size=(2, max(_MIN_DRAW_COUNT, 2 * len(similar_pairs))))
    indices_a, indices_b = drawn_indices
    is_dissimilar = (pids[indices_a] != pids[indices_b]) & (cameras[indices_a] != cameras[indices_b])
    dissimilar_pairs = drawn_indices.T[is_dissimilar][: len(similar_pairs)]
    if not len(dissimilar_pairs):
        raise MscanError("KISSME needs at least 2 training identities with a cross-camera pair")
    if len(dissimilar_pairs) >= _PAIR_STRIDE * _MIN_PAIRS_PER_DIMENSION * _DEFAULT_PCA_DIMENSION:
        # The program strides over the concatenation of both lists.
        dissimilar_pairs = dissimilar_pairs[-len(similar_pairs) % _PAIR_STRIDE :: _PAIR_STRIDE]
        similar_pairs = similar_pairs[::_PAIR_STRIDE]
    if pca_dimension is None:
        pca_dimension = min(_DEFAULT_PCA_DIMENSION, max(1, len(dissimilar_pairs) // _MIN_PAIRS_PER_DIMENSION))
    return fit_kissme(features, similar_pairs, dissimilar_pairs, pca_dimension)
