"""Each update rule and learning-rate policy against real Caffe, on a smooth net, which has no near ties."""

import json
import re
import subprocess

import numpy as np
import pytest
import torch

from mscan.data_prep.errors import MscanError
from mscan.layers.batches import FIRST_ITERATION_VARIABLE
from mscan.tools.engines.pytorch.devices import select_device
from mscan.tools.engines.pytorch.fillers import fill_blob
from mscan.tools.engines.pytorch.settings import compute_learning_rate
from mscan.tools.engines.pytorch.solver import Solver
from mscan.tools.nets.caffe_files import read_weights
from tests.engines.small_nets import CPU, write_random_store
from tests.support import compute_relative_error

NET = """
layer { name: "data" type: "Python" top: "data" top: "label"
        python_param { module: "mscan.layers.shuffled_data" layer: "ShuffledData" param_str: %s } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv" param { lr_mult: 0.5 decay_mult: 2 }
        convolution_param { num_output: 40 kernel_size: 3 stride: 2 bias_term: false weight_filler { type: "msra" } } }
layer { name: "norm" type: "BatchNorm" bottom: "conv" top: "norm" }
layer { name: "tanh" type: "TanH" bottom: "norm" top: "tanh" }
layer { name: "pool" type: "Pooling" bottom: "tanh" top: "pool" pooling_param { pool: AVE kernel_size: 5 stride: 4 } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
        inner_product_param { num_output: 6 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" loss_weight: 2 }
"""
SOLVER = """net: "net.prototxt" base_lr: 0.01 momentum: 0.9 weight_decay: 0.01 max_iter: 6 display: 1
snapshot_prefix: "snapshot" solver_mode: CPU random_seed: 1 """
CASES = [
    'lr_policy: "multistep" gamma: 0.3 stepvalue: 2 stepvalue: 4',
    'lr_policy: "exp" gamma: 0.8 type: "Nesterov"',
    'lr_policy: "inv" gamma: 0.5 power: 0.75 type: "Adam" delta: 1e-4',
    'lr_policy: "poly" power: 2 iter_size: 3 clip_gradients: 20',
    'lr_policy: "sigmoid" gamma: 0.7 stepsize: 3 clip_gradients: 0.5',
    'lr_policy: "fixed" type: "Adam" momentum2: 0.9 delta: 1e-4 iter_size: 2',
]


@pytest.fixture(autouse=True)
def net_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_random_store(tmp_path)
    param_str = json.dumps({"store": ".", "subset": "train", "batch_size": 4, "seed": 1})
    (tmp_path / "net.prototxt").write_text(NET % json.dumps(param_str))


def create_solver(directory, fields, device=CPU):
    (directory / "solver.prototxt").write_text(SOLVER + fields)
    return Solver(directory / "solver.prototxt", device, torch.float32)


@pytest.mark.parametrize("fields", CASES)
def test_caffe_resumes_from_the_engines_snapshot_and_takes_the_same_steps(caffe, tmp_path, fields):
    solver = create_solver(tmp_path, fields)
    for _ in range(3):
        solver.run_step()
    solver.write_snapshot()
    initial_weights = solver.parameters.copy_weights()
    losses = [solver.run_step()[0].item() for _ in range(3)]

    command = [caffe.binary, "train", "-solver", "solver.prototxt", "-snapshot", "snapshot_iter_3.solverstate"]
    environment = {**caffe.get_environment(), FIRST_ITERATION_VARIABLE: "3"}
    log = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, check=True).stderr

    assert losses == pytest.approx([float(loss) for loss in re.findall(r"\), loss = (\S+)", log)], rel=1e-4)
    rates = [compute_learning_rate(solver.settings, iteration) for iteration in (3, 4, 5)]
    assert rates == pytest.approx([float(rate) for rate in re.findall(r", lr = (\S+)", log)], rel=1e-4)
    expected_weights = read_weights(tmp_path / "snapshot_iter_6.caffemodel")
    for name, blobs in solver.parameters.copy_weights().items():
        for actual, expected, initial in zip(blobs, expected_weights[name], initial_weights[name], strict=True):
            assert compute_relative_error(actual - initial, expected - initial) < 1e-4, name


def test_adam_resumes_exactly(tmp_path):
    unbroken = create_solver(tmp_path, CASES[2])
    unbroken.run_step()
    unbroken.write_snapshot()
    resumed = create_solver(tmp_path, CASES[2])
    resumed.restore_snapshot(tmp_path / "snapshot_iter_1.solverstate")
    unbroken.run_step()
    resumed.run_step()
    assert torch.equal(resumed.parameters.values, unbroken.parameters.values)


def test_snapshot_of_another_solver_type_is_rejected(tmp_path):
    create_solver(tmp_path, CASES[0]).write_snapshot()
    with pytest.raises(MscanError, match=r"does not fit .* Adam"):
        create_solver(tmp_path, CASES[2]).restore_snapshot(tmp_path / "snapshot_iter_0.solverstate")


def test_msra_filler_has_variance_2_over_fan_in(tmp_path):
    values = fill_blob(create_solver(tmp_path, CASES[0]).graph.blobs[0], np.random.RandomState(0))
    assert values.var() == pytest.approx(2 / 27, rel=0.1)


def test_classifier_with_fewer_outputs_than_classes_is_rejected(tmp_path):
    path = tmp_path / "net.prototxt"
    path.write_text(path.read_text().replace("num_output: 6", "num_output: 5"))
    with pytest.raises(MscanError, match="'fc' has num_output 5, but the store has 6 classes"):
        create_solver(tmp_path, CASES[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("fields", CASES)
def test_gpu_takes_the_cpus_steps(tmp_path, fields):
    solvers = create_solver(tmp_path, fields), create_solver(tmp_path, fields, select_device("cuda", "fp32")[0])
    initial_values = solvers[0].parameters.values.clone()
    for solver in solvers:
        for _ in range(5):
            solver.run_step()
    expected, actual = ((solver.parameters.values.cpu() - initial_values).numpy() for solver in solvers)
    learned_size = len(solvers[0].parameters.gradient)
    assert compute_relative_error(actual[:learned_size], expected[:learned_size]) < 1e-4
