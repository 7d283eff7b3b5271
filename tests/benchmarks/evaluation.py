"""Evaluation at Market-1501's size, on synthetic features about as good as the paper's, and on nearly random ones."""

import os
import subprocess
import sys
import time
import timeit

import numpy as np

from mscan.tools.api import score
from mscan.tools.tables import format_table
from tests.support import MSCAN_COMMAND, write_features_file

# A child's peak memory starts at its parent's size, so a small process runs the command and reports the peak.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def create_groups(query_count=3_368, gallery_size=19_732, extra_distractor_count=0, noise=0.85):
    """Return features of length 256 and rank 40. As in Market-1501, a third of the gallery is junk and distractors."""
    rng = np.random.default_rng(0)
    identity_count = query_count * 750 // 3_368
    centres = rng.standard_normal((identity_count + 1, 40), np.float32)
    basis = rng.standard_normal((40, 256), np.float32)
    junk_count, distractor_count = gallery_size // 5, gallery_size // 7
    query_pids = rng.integers(1, identity_count + 1, query_count)
    gallery_pids = np.r_[
        np.full(junk_count, -1),
        np.zeros(distractor_count + extra_distractor_count, int),
        rng.integers(1, identity_count + 1, gallery_size - junk_count - distractor_count),
    ]
    groups = {}
    for name, pids in (("query", query_pids), ("gallery", gallery_pids)):
        has_identity = (pids > 0)[:, None]
        offsets = rng.standard_normal((len(pids), 40), np.float32) * np.float32(np.where(has_identity, noise, 1.3))
        groups[name] = (offsets + centres[pids] * has_identity) @ basis, pids, rng.integers(1, 7, len(pids))
    return groups


def measure_command(*argv):
    """Return the seconds and the peak gigabytes of an ``mscan`` command, as table cells."""
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *MSCAN_COMMAND, *map(os.fspath, argv)]
    start_time = time.perf_counter()
    peak_kilobytes = int(subprocess.check_output(command))
    return f"{time.perf_counter() - start_time:.1f}", f"{peak_kilobytes / 1e6:.2f}"


def measure_in_memory(label, noise):
    groups = create_groups(noise=noise)
    query, query_pids, query_cameras = groups["query"]
    gallery, gallery_pids, gallery_cameras = groups["gallery"]

    def compute_scores():
        return score(query, gallery, query_pids, gallery_pids, query_cameras, gallery_cameras)

    functions = [lambda: query @ gallery.T, lambda: np.argsort(query @ gallery.T), compute_scores]
    durations = [min(timeit.repeat(function, number=1, repeat=3)) for function in functions]
    product_seconds, sort_seconds, mscan_seconds = durations
    return [
        f"{label} (mAP {compute_scores()['mAP']:.0f})",
        *(f"{seconds:.2f}" for seconds in durations),
        f"{mscan_seconds / product_seconds:.1f}x",
        f"{sort_seconds / mscan_seconds:.1f}x",
    ]


def run_benchmark(work_directory, device):
    in_memory_table = format_table(
        ["seconds; features", "product", "product + argsort", "mscan", "of the product", "vs argsort"],
        [measure_in_memory("like a trained net's", 0.85), measure_in_memory("nearly random", 30)],
    )
    cases = {
        "Market-1501's size": ({}, []),
        "with --rerank": ({}, ["--rerank"]),
        "with 500,000 distractors": ({"extra_distractor_count": 500_000}, []),
        "ten times the queries and the gallery": ({"query_count": 33_680, "gallery_size": 197_320}, []),
    }
    rows = []
    for label, (sizes, options) in cases.items():
        path = write_features_file(work_directory / "f.h5", "market1501", **create_groups(**sizes))
        rows.append([label, *measure_command("evaluate", path, *options)])
    return f"{in_memory_table}\n\n{format_table(['mscan evaluate', 'seconds', 'peak GB'], rows)}"
