"""Nets and solvers that a user has edited, as in docs/your-nets.md."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from mscan.data_prep.errors import MscanError
from mscan.prototxt.recipe import Recipe
from mscan.tools.api import Extractor, load_module
from mscan.tools.nets.caffe_files import encode_weights
from mscan.tools.runs.directory import RunDirectory
from mscan.tools.runs.models import load_model
from tests.support import REPOSITORY_ROOT, compute_relative_error, run_cli, run_cli_expecting_error, run_in_pycaffe

RGB = np.random.RandomState(0).randint(0, 256, (2, 160, 64, 3), np.uint8)
BGR = RGB.transpose(0, 3, 1, 2)[:, ::-1]
IMAGES = ((BGR - np.reshape([104, 117, 123], (3, 1, 1))) / 256).astype(np.float32)
DATA_LAYER = r"""layer { name: "data" type: "Python" top: "data" top: "label" python_param {
  module: "mscan.layers.shuffled_data" layer: "ShuffledData"
  param_str: '{"store": "elsewhere", "subset": "train", "batch_size": 2, "seed": 1}' } }
"""
STOCK_DATA_LAYER = """layer { name: "data" type: "Data" top: "data" top: "label"
  data_param { source: "elsewhere" backend: LMDB batch_size: 2 } transform_param { scale: 0.01 mean_value: 50 } }
"""
BODY = """# A user's comment.
layer { name: "pool" type: "Pooling" bottom: "data" top: "pool" pooling_param { pool: AVE kernel_size: 16 stride: 16 } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "feature"
  inner_product_param { num_output: 7 weight_filler { type: "xavier" } } }
layer { name: "activation" type: "TanH" bottom: "feature" top: "feature" }
layer { name: "scores" type: "InnerProduct" bottom: "feature" top: "scores" inner_product_param { num_output: 6 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" loss_weight: 100 }
layer { name: "unused" type: "Reduction" bottom: "feature" top: "unused" }
"""
TORCH_BODY = BODY[: BODY.index('layer { name: "unused"')]
SOLVER = """net: "net.prototxt" type: "Adam" momentum: 0.9 base_lr: 0.002 lr_policy: "multistep" stepvalue: 1 gamma: 0.5
iter_size: 2 max_iter: 2 display: 1 solver_mode: CPU"""


def write_files(directory, net=DATA_LAYER + TORCH_BODY, solver=SOLVER):
    (directory / "net.prototxt").write_text(net)
    (directory / "solver.prototxt").write_text(solver, encoding="utf-8-sig")
    return directory / "solver.prototxt"


def compute_features(model, engine="caffe"):
    with Extractor(model, engine) as extractor:
        return extractor.features(RGB)


def compute_expected_features(model, images, activation=np.tanh):
    weights, biases = load_model(model).weights["fc"]
    return activation(images.reshape(2, 3, 10, 16, 4, 16).mean((3, 5)).reshape(2, -1) @ weights.T + biases)


@pytest.fixture(scope="module")
def user_run(caffe, create_once, store, tmp_path_factory):
    solver_path = write_files(tmp_path_factory.mktemp("files"))
    return create_once("user_run", lambda path: run_cli("train", solver_path, store, "--out", path))


@pytest.mark.parametrize("engine", ["caffe", "torch"])
def test_lone_caffemodel_gives_the_features_of_its_net(user_run, tmp_path, engine):
    weights_path = shutil.copy(user_run / "model.caffemodel", tmp_path)
    expected = compute_expected_features(user_run, IMAGES)
    assert compute_relative_error(compute_features(weights_path, engine), expected) < 1e-5


def test_stale_deploy_net_is_ignored(user_run, tmp_path):
    weights_path = shutil.copy(user_run / "model.caffemodel", tmp_path)
    (tmp_path / "deploy.prototxt").write_text((user_run / "deploy.prototxt").read_text().replace("AVE", "MAX"))
    assert "AVE" in load_model(weights_path).deploy_net.text


def test_settings_state_the_solvers_values_and_the_net_keeps_its_text(user_run):
    recipe = RunDirectory(user_run).read_settings().recipe
    assert (recipe.iterations, recipe.rate, recipe.rate_policy, recipe.batch_size) == (2, 0.002, "multistep", 2)
    assert (user_run / "train_val.prototxt").read_text().endswith(TORCH_BODY)


def test_finished_run_continues_on_the_other_engine(user_run, store, tmp_path):
    run = RunDirectory(shutil.copytree(user_run, tmp_path / "run"))
    options = "--iterations", 4, "--snapshot-every", 1, "--engine", "torch"
    run_cli("train", write_files(tmp_path), store, "--out", run.path, *options)
    assert run.list_snapshots() == [4, 3, 2]
    assert run.read_settings().recipe.iterations == 4


def test_layers_that_only_caffe_implements_train_and_extract(caffe, store, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOG_minloglevel", "2")
    solver_path = write_files(tmp_path, STOCK_DATA_LAYER + BODY.replace("TanH", "ELU"))
    run_cli("train", solver_path, store, "--out", tmp_path / "run")
    weights_path = shutil.copy(tmp_path / "run/model.caffemodel", tmp_path)
    expected = compute_expected_features(weights_path, (BGR - 50.0) * 0.01, lambda x: np.where(x > 0, x, np.expm1(x)))
    assert compute_relative_error(compute_features(weights_path), expected) < 1e-5
    with pytest.raises(MscanError, match="is not implemented"):
        load_module(weights_path)


@pytest.mark.parametrize(
    ("old", "new", "solver", "expected_message"),
    [
        ("TanH", "Tanh", SOLVER, "layer 'activation'"),
        ("num_output: 6", "num_output: 5", SOLVER, "layer 'scores' has num_output 5, but the store has 6"),
        ('"feature"', '"embedding"', SOLVER, "no layer has top: 'feature'"),
        ("stride", "strde", SOLVER, "strde"),
        ("", "", "", "max_iter is missing"),
    ],
)
def test_bad_input_claims_no_directory(caffe, store, tmp_path, old, new, solver, expected_message):
    solver_path = write_files(tmp_path, (DATA_LAYER + BODY).replace(old, new), solver)
    message = run_cli_expecting_error("train", solver_path, store, "--out", tmp_path / "run")
    assert expected_message in message and ".prototxt" in message
    assert not (tmp_path / "run").exists()


def test_solverstate_given_as_a_model_is_named(user_run):
    with pytest.raises(MscanError, match="is a solverstate"):
        load_model(user_run / "snapshots/mscan_iter_2.solverstate")


def test_report_of_a_log_has_the_loss_curve(user_run, tmp_path):
    run_cli("report", shutil.copy(user_run / "train.log", tmp_path), "--out", tmp_path / "report.html")
    assert "Training loss" in (tmp_path / "report.html").read_text()


def test_fine_tuning_step_scales_with_the_run():
    assert Recipe.from_model("body", fine_tuned=True, iterations=5000).step == 4000


def test_module_gives_caffes_features(caffe):
    import torch

    code = """
    net = caffe.Net(args[0] + "/deploy.prototxt", caffe.TEST, weights=args[0] + "/model.caffemodel")
    outputs.update(net.forward(data=inputs["images"]))
    """
    expected = run_in_pycaffe(code, Path(REPOSITORY_ROOT, "models/market1501-part"), images=IMAGES[:1])["feature"]
    actual = load_module("market1501-part")(torch.from_numpy(IMAGES[:1])).detach().numpy()
    assert compute_relative_error(actual, expected) < 1e-4


def test_solver_edited_in_the_run_directory_is_recorded(user_run, store, tmp_path):
    run = RunDirectory(shutil.copytree(user_run, tmp_path / "run"))
    run.weights_path.unlink()
    run.solver_path.write_text(
        run.solver_path.read_text().replace("max_iter: 2", "max_iter: 3").replace("0.002", "0.5")
    )
    run_cli("train", write_files(tmp_path), store, "--out", run.path)
    recipe = run.read_settings().recipe
    assert (recipe.iterations, recipe.rate) == (3, 0.5)


@pytest.mark.parametrize("engine", ["caffe", "torch"])
def test_input_header_with_another_size_gives_features(caffe, tmp_path, engine):
    weights = {"fc": [np.zeros((7, 3 * 16 * 8)), np.ones(7)]}
    (tmp_path / "model.caffemodel").write_bytes(encode_weights("net", weights))
    header = 'input: "data" input_dim: 1 input_dim: 3 input_dim: 256 input_dim: 128\n'
    (tmp_path / "deploy.prototxt").write_text(header + BODY[: BODY.index('layer { name: "scores"')])
    np.testing.assert_allclose(compute_features(tmp_path, engine), np.full((2, 7), np.tanh(1)), 1e-5)


def test_non_ascii_store_path_trains_under_the_c_locale(caffe, store, tmp_path, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    run_cli("train", write_files(tmp_path), shutil.copytree(store, tmp_path / "é"), "--out", tmp_path / "run")
    assert RunDirectory(tmp_path / "run").is_finished()


def test_model_given_as_a_snapshot_is_named():
    assert ".solverstate" in run_cli_expecting_error("caffe", "train", "-snapshot", "body.caffemodel")


def test_matlab_file_given_as_features_is_named(tmp_path):
    (tmp_path / "result.mat").write_bytes(b"MATLAB 5.0 MAT-file")
    assert "is a MATLAB file" in run_cli_expecting_error("evaluate", tmp_path / "result.mat")
