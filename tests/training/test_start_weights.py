import json
import shutil

import numpy as np
import pytest

from mscan.tools.nets.caffe_files import read_weights
from mscan.tools.runs.log import read_log
from mscan.tools.runs.models import load_model, locate_model
from tests import layouts
from tests.support import (
    compute_relative_error,
    evaluate_features,
    read_hdf5_dataset,
    run_cli,
    run_cli_expecting_error,
)
from tests.training.support import read_settings_json, write_settings_json


def test_fusion_starts_from_body_and_part_with_concatenated_classifiers(get_run):
    body, part = (load_model(get_run(model)).weights for model in ("body", "part"))
    start = read_weights(get_run("fusion") / "start.caffemodel")
    body_weights, body_bias = body.pop("classifier_body")
    part_weights, part_bias = part.pop("classifier_part")
    weights, bias = start.pop("classifier_fusion")
    assert np.array_equal(weights, np.c_[body_weights, part_weights])
    assert np.allclose(2 * bias, body_bias + part_bias)
    np.testing.assert_equal(start, {**body, **part})


def test_engine_loads_the_start_weights(get_run):
    fusion, part = (load_model(get_run(model)).weights for model in ("fusion", "part"))
    assert compute_relative_error(fusion["loc/conv0"][0], part["loc/conv0"][0]) < 0.01


@pytest.mark.parametrize(("options", "expected_rate"), [([], 0.001), (["--rate", 0.01], 0.01)])
def test_fusion_defaults_to_the_authors_rate(get_run, store, tmp_path, options, expected_rate):
    options = "--iterations", 1, "--batch-size", 2, *options
    run_cli("train", "fusion", store, "--out", tmp_path, *options, "--weights", get_run("body"), get_run("part"))
    assert f"Iteration 0, lr = {expected_rate}\n" in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize(
    ("source_models", "expected_message"),
    [
        ([], "--weights BODY_RUN PART_RUN"),
        (["body"], "first loc/conv0, get no weights"),
        (["body", "fusion"], "both contain the layer"),
    ],
)
def test_fusion_needs_one_source_for_each_layer(get_run, store, tmp_path, source_models, expected_message):
    options = ["--weights", ",".join(str(get_run(model)) for model in source_models)] if source_models else []
    assert expected_message in run_cli_expecting_error("train", "fusion", store, "--out", tmp_path / "run", *options)
    assert not (tmp_path / "run").exists()


def test_fuse_writes_the_weights_that_train_starts_from(get_run, tmp_path):
    run_cli("fuse", get_run("body"), get_run("part"), "--out", tmp_path / "start")
    assert (tmp_path / "start").read_bytes() == (get_run("fusion") / "start.caffemodel").read_bytes()


def test_fuse_rejects_an_existing_output(get_run, tmp_path):
    (tmp_path / "start").touch()
    assert "--overwrite" in run_cli_expecting_error(
        "fuse", get_run("body"), get_run("part"), "--out", tmp_path / "start"
    )


@pytest.mark.parametrize("difference", ["class count", "fingerprint"])
def test_fuse_rejects_classifiers_of_different_identities(get_run, tmp_path, difference):
    if difference == "class count":  # A single .caffemodel has no settings to compare.
        body = shutil.copy(locate_model("market1501-body").weights_path, tmp_path)
    else:
        body = shutil.copytree(get_run("body"), tmp_path / "body")
        write_settings_json(body, {**read_settings_json(body), "fingerprint": "of another store"})
    message = run_cli_expecting_error("fuse", body, get_run("part"), "--out", tmp_path / "start")
    assert "classifiers of the same identities" in message
    assert not (tmp_path / "start").exists()


@pytest.fixture(scope="module")
def user_dataset_run(create_once, get_run):
    """A directory with ``images`` of 6 identities, their ``store``, and a ``run`` of body fine-tuned on it."""

    def create(path):
        images = layouts.write_identity_directories(path / "images")
        run_cli("prepare", "folder", images, "--out", path / "store", "--seed", 7)
        options = "--weights", get_run("body"), "--iterations", 2, "--batch-size", 4
        run_cli("train", "body", path / "store", "--out", path / "run", *options)

    return create_once("user_dataset_run", create)


def test_fine_tuning_keeps_the_backbone_and_replaces_the_classifier(user_dataset_run, get_run):
    model = load_model(user_dataset_run / "run")
    assert model.weights["classifier_body"][0].shape == (3, 128)
    assert model.settings.recipe.rate == 0.001
    assert compute_relative_error(model.weights["fc_body"][0], load_model(get_run("body")).weights["fc_body"][0]) < 0.05


def test_fine_tuned_model_is_tested_on_the_other_identities(user_dataset_run, tmp_path):
    run_cli("extract", user_dataset_run / "run", user_dataset_run / "images", "--out", tmp_path / "f.h5")
    test_identities = {name.decode().split("/")[0] for name in read_hdf5_dataset(tmp_path / "f.h5", "gallery/names")}
    training_identities = json.loads((user_dataset_run / "store/manifest.json").read_text())["label_map"]
    assert len(test_identities) == 3
    assert test_identities.isdisjoint(training_identities)


def test_fine_tuned_model_rejects_a_split_with_another_seed(user_dataset_run, tmp_path):
    command = "extract", user_dataset_run / "run", user_dataset_run / "images", "--out", tmp_path / "f.h5"
    assert "test identities" in run_cli_expecting_error(*command, "--seed", 1)


def test_fine_tuned_model_rejects_a_split_changed_by_new_identities(user_dataset_run, tmp_path):
    images = shutil.copytree(user_dataset_run / "images", tmp_path / "images")
    layouts.write_identity_directories(images, names=["new 0", "new 1"])
    command = "extract", user_dataset_run / "run", images, "--out", tmp_path / "f.h5", "--dataset", "folder"
    assert "which the model was trained on" in run_cli_expecting_error(*command)


@pytest.fixture(scope="module")
def shipped_model_run(create_once):
    """Like ``user_dataset_run``, with 60 identities, 60 iterations and the shipped body model."""

    def create(path):
        images = layouts.write_identity_directories(path / "images", names=[f"person {index}" for index in range(60)])
        run_cli("prepare", "folder", images, "--out", path / "store")
        options = "--iterations", 60, "--batch-size", 16, "--weights", "market1501-body", "--engine", "torch"
        run_cli("train", "body", path / "store", "--out", path / "run", *options)

    return create_once("shipped_model_run", create)


def test_fine_tuning_initial_loss_is_log_class_count(shipped_model_run):
    assert read_log(shipped_model_run / "run/train.log").loss[0] == pytest.approx(np.log(30), 1e-4)


def test_fine_tuning_improves_map(shipped_model_run, tmp_path):
    def compute_map(model):
        options = "--dataset", "folder", "--engine", "torch", "--overwrite"
        run_cli("extract", model, shipped_model_run / "images", "--out", tmp_path / "f.h5", *options)
        return evaluate_features(tmp_path / "f.h5")["single_query"]["mAP"]

    assert compute_map(shipped_model_run / "run") > compute_map("market1501-body") + 20
