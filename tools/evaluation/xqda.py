"""XQDA (Liao et al., CVPR 2015), as the MARS evaluation program runs it."""

import numpy as np

from mscan.data_prep.errors import MscanError
from mscan.tools.evaluation.distances import Metric

REGULARISER = 0.001


def learn_xqda(features: np.ndarray, pids: np.ndarray, cameras: np.ndarray, rng: np.random.RandomState) -> Metric:
    """Shuffle and pair each identity's samples, and fit XQDA to the pairs whose cameras differ.

    Args:
        features: L2-normalised training features, (N, D).
        pids: (N,).
        cameras: (N,).
        rng: The source of the shuffles.
    """
    order = np.argsort(pids, kind="stable")
    pairs = []
    for identity_indices in np.split(order, np.flatnonzero(np.diff(pids[order])) + 1):
        pair_count = len(identity_indices) // 2
        pairs.append(rng.permutation(identity_indices)[: 2 * pair_count].reshape(2, pair_count))
    indices_a, indices_b = np.hstack(pairs)
    is_cross_camera = cameras[indices_a] != cameras[indices_b]
    indices_a, indices_b = indices_a[is_cross_camera], indices_b[is_cross_camera]
    identity_count = len(np.unique(pids[indices_a]))
    if identity_count < 2:
        raise MscanError(f"XQDA needs at least 2 training identities with a cross-camera pair; found {identity_count}")
    return fit_xqda(features[indices_a], pids[indices_a], features[indices_b], pids[indices_b])


def _compute_scatter(
    features_a: np.ndarray, labels_a: np.ndarray, features_b: np.ndarray, labels_b: np.ndarray, label_count: int
) -> tuple[np.ndarray, int]:
    """Return the sum (D, D) of ``outer(a - b, a - b)`` over all pairs with equal labels, and the number of pairs."""
    sums_a, sums_b = np.zeros((2, label_count, features_a.shape[1]))
    np.add.at(sums_a, labels_a, features_a)
    np.add.at(sums_b, labels_b, features_b)
    counts_a = np.bincount(labels_a, minlength=label_count)
    counts_b = np.bincount(labels_b, minlength=label_count)
    scatter_a = (features_a.T * counts_b[labels_a]) @ features_a
    scatter_b = (features_b.T * counts_a[labels_b]) @ features_b
    cross_term = sums_a.T @ sums_b
    return scatter_a + scatter_b - cross_term - cross_term.T, int(counts_a @ counts_b)


def fit_xqda(features_a: np.ndarray, pids_a: np.ndarray, features_b: np.ndarray, pids_b: np.ndarray) -> Metric:
    """Fit the XQDA subspace and metric to two labelled views.

    Args:
        features_a: (N, D).
        pids_a: (N,).
        features_b: (M, D).
        pids_b: (M,).

    Returns:
        A metric whose projection has one column for each singular value above 1, and at least one.
    """
    basis = np.eye(features_a.shape[1])
    if features_a.shape[1] > len(features_a) + len(features_b):  # Working in the span of the samples only saves time.
        basis = np.linalg.qr(np.vstack([features_a, features_b]).T)[0]
        features_a, features_b = features_a @ basis, features_b @ basis
    identities, labels = np.unique(np.r_[pids_a, pids_b], return_inverse=True)
    labels_a, labels_b = np.split(labels, [len(pids_a)])
    intra_scatter, intra_count = _compute_scatter(features_a, labels_a, features_b, labels_b, len(identities))
    total_scatter, total_count = _compute_scatter(
        features_a, np.zeros_like(labels_a), features_b, np.zeros_like(labels_b), len(identities)
    )
    intra_covariance = intra_scatter / intra_count + REGULARISER * np.eye(len(intra_scatter))
    extra_covariance = (total_scatter - intra_scatter) / (total_count - intra_count)

    # The program takes singular vectors, where its paper describes a generalised eigenproblem.
    singular_vectors, singular_values, _ = np.linalg.svd(np.linalg.solve(intra_covariance, extra_covariance))
    subspace = singular_vectors[:, : max(1, int((singular_values > 1).sum()))]
    intra_precision = np.linalg.inv(subspace.T @ intra_covariance @ subspace)
    extra_precision = np.linalg.inv(subspace.T @ extra_covariance @ subspace)
    return Metric.from_quadratic_form(basis @ subspace, intra_precision - extra_precision)
