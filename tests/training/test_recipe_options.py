import shutil
from dataclasses import fields

import numpy as np
import pytest

from mscan.prototxt.recipe import PRESETS, Recipe
from mscan.tools.commands.arguments import RECIPE_OPTIONS
from mscan.tools.nets.caffe_files import read_weights
from mscan.tools.runs.directory import RunDirectory
from mscan.tools.runs.models import load_model
from tests.support import read_hdf5_dataset, run_cli, run_cli_expecting_error
from tests.training.support import delete_snapshots_after

TWO_ITERATIONS = ["--iterations", 2, "--batch-size", 4]


@pytest.fixture(scope="module")
def get_strong_run(create_once, caffe, store):
    def get_model_run(model):
        options = "--recipe", "strong", "--erase", 0.25, *TWO_ITERATIONS
        return create_once(f"strong-{model}", lambda path: run_cli("train", model, store, "--out", path, *options))

    return get_model_run


def test_every_recipe_field_has_an_option():
    assert {field.name for field in fields(Recipe)} == {"model", *RECIPE_OPTIONS}


def test_options_override_the_preset(get_strong_run):
    expected = Recipe("body", **{**PRESETS["strong"], "erase": 0.25, "iterations": 2, "batch_size": 4})
    assert load_model(get_strong_run("body")).settings.recipe == expected


def test_fusion_inherits_feature_norm_and_classifiers_without_bias(get_strong_run, store, tmp_path):
    body, part = get_strong_run("body"), get_strong_run("part")
    run_cli("train", "fusion", store, "--out", tmp_path / "run", *TWO_ITERATIONS, "--weights", body, part)
    settings = load_model(tmp_path / "run").settings
    assert settings.recipe.feature_norm
    assert not settings.fine_tuned
    expected = np.c_[load_model(body).weights["classifier_body"][0], load_model(part).weights["classifier_part"][0]]
    np.testing.assert_equal(read_weights(tmp_path / "run/start.caffemodel")["classifier_fusion"], [expected])


def test_fuse_rejects_sources_that_differ_in_feature_norm(get_strong_run, get_run, tmp_path):
    command = "fuse", get_strong_run("body"), get_run("part"), "--out", tmp_path / "start"
    assert "different values of --feature-norm" in run_cli_expecting_error(*command)


def test_inherited_feature_norm_resumes_without_weights_option(get_strong_run, store, tmp_path):
    command = "train", "body", store, "--out", tmp_path, *TWO_ITERATIONS
    run_cli(*command, "--weights", get_strong_run("body"))
    delete_snapshots_after(tmp_path, 1)
    run_cli(*command)
    assert "fc_body_bn" in load_model(tmp_path).weights


def test_fine_tuning_can_add_feature_norm(get_run, store, tmp_path):
    options = "--weights", get_run("body"), "--feature-norm", "true", *TWO_ITERATIONS
    run_cli("train", "body", store, "--out", tmp_path, *options)
    assert "fc_body_bn" in load_model(tmp_path).weights


def test_single_caffemodel_with_feature_norm_gets_the_deploy_net_of_its_run(get_strong_run, tmp_path):
    run = get_strong_run("body")
    weights_path = shutil.copy(run / "model.caffemodel", tmp_path)
    actual, expected = (load_model(path).deploy_net.message for path in (weights_path, run))
    for layer in (*actual.layer, *expected.layer):
        layer.ClearField("param")  # Caffe adds lr_mult: 0 to the BatchNorm layers that it records.
    assert actual == expected


def test_plus_trains_with_its_own_preset_and_extracts(get_run, get_features):
    model = load_model(get_run("plus"))
    assert RunDirectory(get_run("plus")).read_solver().lr_policy == "poly"
    feature_length = model.weights["classifier_plus"][0].shape[1]
    assert read_hdf5_dataset(get_features("plus"), "query/features").shape == (8, feature_length)
