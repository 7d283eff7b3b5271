"""Helpers for the evaluation tests."""

import numpy as np


def get_golden_group(golden, name):
    return golden[f"{name}_feat"], golden[f"{name}_pid"], golden[f"{name}_cam"]


def compute_dense_matrix(distances):
    rows, columns = np.indices(distances.shape).reshape(2, -1)
    return distances.compute_exact(rows, columns).reshape(distances.shape)


def create_two_views(identity_count=30, images_per_view=2, noise=0.8, seed=0):
    """Return the groups query and gallery. The identities' centres are fixed, and ``seed`` selects the noise."""
    centres = np.random.default_rng(100).standard_normal((identity_count + 1, 8))
    pids = np.arange(1, identity_count + 1).repeat(images_per_view)
    rng = np.random.default_rng(seed)
    return {
        name: (centres[pids] + noise * rng.standard_normal((len(pids), 8)), pids, np.full(len(pids), camera))
        for name, camera in (("query", 1), ("gallery", 2))
    }
