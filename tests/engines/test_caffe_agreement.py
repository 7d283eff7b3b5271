"""The PyTorch engine against real Caffe, in fp32, from the same weights and batches, with dropout off."""

import re
import subprocess

import numpy as np
import pytest

from mscan.prototxt.schema import SolverState
from mscan.tools.nets import caffe_files
from mscan.tools.runs.log import read_log
from tests.engines.small_nets import assert_states_agree, copy_state, restore_solver, write_tie_free_run
from tests.support import compute_relative_error, read_hdf5_dataset, run_cli, run_in_pycaffe

# Each case is a model, the number of steps to compare, and a preset. The third step follows a drop of the rate.
CASES = {
    "body": ("body", 3, None),
    "part": ("part", 1, None),
    "fusion": ("fusion", 1, None),
    "part-rigid": ("part-rigid", 1, None),
    "strong": ("body", 3, "strong"),
    "plus": ("plus", 1, None),
}


@pytest.fixture(scope="module", params=CASES)
def caffe_run(request, create_once, caffe):
    """A directory with the engine's ``snapshot_iter_0``, and Caffe's snapshots of the following steps."""
    model, step_count, preset = CASES[request.param]

    def create(directory):
        directory.mkdir()
        write_tie_free_run(directory, model, step_count, iterations=step_count + 1, preset=preset)
        command = [caffe.binary, "train", "-solver", "solver.prototxt", "-snapshot", "snapshot_iter_0.solverstate"]
        with (directory / "train.log").open("w") as log:
            subprocess.run(command, cwd=directory, env=caffe.get_environment(), stderr=log, check=True)

    return create_once(f"agreement-{request.param}", create)


def read_caffe_state(directory, iteration):
    path = directory / f"snapshot_iter_{iteration}.solverstate"
    history = caffe_files.decode_blobs(caffe_files.read_binary_message(path, SolverState).history, path)
    weights = caffe_files.read_weights(path.with_suffix(".caffemodel"))
    return [blob for blobs in weights.values() for blob in blobs], history


@pytest.mark.parametrize("passes", [None, ()], ids=["optimised", "plain"])
def test_loss_weights_momentum_and_statistics_equal_caffes_at_each_step(caffe_run, passes):
    solver = restore_solver(caffe_run, passes=passes)
    expected_losses = read_log(caffe_run / "train.log").loss
    for iteration in range(solver.settings.test_interval):
        assert solver.run_step()[0].item() == pytest.approx(expected_losses[iteration], rel=1e-4)
        assert_states_agree(solver.graph, copy_state(solver), read_caffe_state(caffe_run, iteration + 1))


def test_each_constraint_is_active_in_the_compared_step(tmp_path):
    solver = restore_solver(write_tie_free_run(tmp_path, "part"))
    losses = dict(zip(solver.graph.loss_weights, solver.run_step()[1:], strict=True))
    assert {name[:-1] for name, loss in losses.items() if loss > 0} >= {"loss_cen", "loss_pos", "loss_in"}


def test_engine_resumes_from_caffes_snapshot(caffe_run):
    last_iteration = restore_solver(caffe_run).settings.test_interval
    solver = restore_solver(caffe_run, iteration=last_iteration - 1)
    solver.run_step()
    assert_states_agree(solver.graph, copy_state(solver), read_caffe_state(caffe_run, last_iteration))


def test_validation_equals_caffes(caffe_run):
    solver = restore_solver(caffe_run, iteration=restore_solver(caffe_run).settings.test_interval)
    outputs = re.findall(r"Test net output #\d+: (\w+) = (\S+)", (caffe_run / "train.log").read_text())
    expected = {name: float(value) for name, value in reversed(outputs)}  # The first validation wins.
    assert solver.run_validation() == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_pycaffe_loads_what_the_engine_writes(caffe_run):
    code = """
    net = caffe.Net(args[0], caffe.TEST, weights=args[1])
    for name, blobs in net.params.items():
        outputs.update({f"{name} {index}": blob.data for index, blob in enumerate(blobs)})
    """
    path = caffe_run / "snapshot_iter_0.caffemodel"
    actual = run_in_pycaffe(code, caffe_run / "net.prototxt", path)
    weights = caffe_files.read_weights(path)
    expected = {f"{name} {index}": blob for name, blobs in weights.items() for index, blob in enumerate(blobs)}
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("model", ["body", "part", "fusion", "part-rigid", "mscan-1", "plus"])
def test_full_size_features_equal_caffes(get_run, get_features, market, tmp_path, model):
    path = tmp_path / "features.h5"
    run_cli("extract", get_run(model), market, "--out", path, "--engine", "torch")
    names = ["gallery/features", "query/thetas"] if model in ("part", "fusion") else ["gallery/features"]
    for name in names:
        assert (
            compute_relative_error(read_hdf5_dataset(path, name), read_hdf5_dataset(get_features(model), name)) < 1e-4
        )
