"""``mscan evaluate`` under the other protocols and metrics, on synthetic features: at each dataset's size, and at
ten times its identities."""

import numpy as np

from mscan.tools.tables import format_table
from tests.benchmarks.evaluation import measure_command
from tests.support import write_features_file


def draw_group(rng, pids, cameras):
    """Return features of length 256, in which an identity is a point in a subspace of 40 dimensions."""
    centres, basis = rng.standard_normal((pids.max() + 1, 40)), rng.standard_normal((40, 256))
    points = (centres[pids] + 0.85 * rng.standard_normal((len(pids), 40))) @ basis
    return np.float32(points + rng.standard_normal(points.shape)), pids, cameras


def select_rows(group, selection):
    return tuple(values[selection] for values in group)


def create_two_views(identity_count, images_per_view, test_identity_count, split_count):
    rng = np.random.default_rng(0)
    cameras = np.tile(np.repeat([1, 2], images_per_view), identity_count)
    group = draw_group(rng, np.repeat(np.arange(1, identity_count + 1), 2 * images_per_view), cameras)
    return {
        "splits": np.array([rng.permutation(identity_count)[:test_identity_count] + 1 for _ in range(split_count)]),
        "train": group,
        "query": select_rows(group, cameras == 1),
        "gallery": select_rows(group, cameras == 2),
    }


def create_tracklets(scale):
    rng = np.random.default_rng(0)
    train_count, test_count, query_count = 8_298 * scale, 12_180 * scale, 1_980 * scale
    pids = np.r_[rng.integers(0, 625 * scale, train_count), rng.integers(625 * scale, 1_261 * scale, test_count)] + 1
    group = draw_group(rng, pids, rng.integers(1, 7, len(pids)))
    return {
        "train": select_rows(group, slice(train_count)),
        "gallery": select_rows(group, slice(train_count, None)),
        "query": select_rows(group, slice(train_count, train_count + query_count)),
    }


METRIC_OPTIONS = [[], ["--metric", "xqda"], ["--metric", "kissme"]]
CASES = {
    "cuhk03": (lambda scale: create_two_views(1_360 * scale, 5, 100 * scale, 20), METRIC_OPTIONS),
    "viper": (lambda scale: create_two_views(632 * scale, 1, 316 * scale, 100), METRIC_OPTIONS),
    "mars": (create_tracklets, [*METRIC_OPTIONS, ["--rerank"]]),
}


def run_benchmark(work_directory, device):
    rows = []
    for protocol, (create_content, option_lists) in CASES.items():
        paths = [
            write_features_file(work_directory / f"{scale}.h5", protocol, **create_content(scale)) for scale in (1, 10)
        ]
        for options in option_lists:
            cells = [cell for path in paths for cell in measure_command("evaluate", path, *options)]
            rows.append([" ".join([protocol, *options]), *cells])
    return format_table(["mscan evaluate", "seconds", "peak GB", "tenfold: seconds", "peak GB"], rows)
