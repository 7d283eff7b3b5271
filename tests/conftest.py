"""Session fixtures: a synthetic Market-1501, its store, short runs and their features. Tests must not modify them."""

import os
import signal

# Tests run in parallel, so limit each to one thread. The libraries read these variables on import.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

# A shell starts background jobs with SIGINT ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402
from filelock import FileLock  # noqa: E402

from mscan.prototxt.recipe import ARCHITECTURES  # noqa: E402
from tests.support import SHORT_RUN_ARGUMENTS, run_cli  # noqa: E402


@pytest.fixture(scope="session")
def caffe():
    from mscan.tools.engines.caffe.discovery import find_caffe
    from mscan.tools.engines.caffe.installation import has_packaged_build

    if not has_packaged_build() and not os.environ.get("MSCAN_CAFFE"):
        pytest.skip("Caffe has no packaged build for this platform")
    return find_caffe()


@pytest.fixture(scope="session")
def create_once(tmp_path_factory):
    """A function that calls ``create(path)`` once for all test processes, and returns the path."""
    base_directory = tmp_path_factory.getbasetemp()
    if os.environ.get("PYTEST_XDIST_WORKER"):
        base_directory = base_directory.parent

    def get_or_create(name, create):
        path = base_directory / name
        with FileLock(base_directory / f"{name}.lock"):
            if not path.exists():
                create(path)
        return path

    return get_or_create


@pytest.fixture(scope="session")
def market(create_once):
    """6 training identities with 36 images; 4 test identities with 8 queries and a gallery of 14."""
    from mscan.data_prep.synthetic import write_market

    return create_once(
        "market", lambda path: write_market(path, train_identity_count=6, test_identity_count=4, images_per_camera=2)
    )


@pytest.fixture(scope="session")
def store(create_once, market):
    return create_once("store", lambda path: run_cli("prepare", "market1501", market, "--out", path))


@pytest.fixture(scope="session")
def get_run(create_once, store, caffe):
    """A function that returns a finished run of a model, from a few iterations of ``caffe train``."""

    def get_model_run(model):
        source_runs = [get_model_run(name) for name in ARCHITECTURES[model].source_models]
        options = [*SHORT_RUN_ARGUMENTS, "--weights", *source_runs] if source_runs else SHORT_RUN_ARGUMENTS
        return create_once(model, lambda path: run_cli("train", model, store, "--out", path, *options))

    return get_model_run


@pytest.fixture(scope="session")
def get_features(create_once, market, get_run):
    """A function that returns real Caffe's features file of ``market`` for that run."""

    def get_model_features(model):
        run = get_run(model)
        return create_once(f"{model}.h5", lambda path: run_cli("extract", run, market, "--out", path))

    return get_model_features
