import shutil
import signal

import pytest
from filelock import FileLock

from mscan.tools.runs.log import read_log
from mscan.tools.runs.models import load_model
from mscan.tools.training import job
from tests.support import (
    SHORT_RUN_ARGUMENTS,
    compute_relative_error,
    run_cli,
    run_cli_expecting_error,
    start_cli,
    wait_until,
)
from tests.training.support import LONG_RUN_ARGUMENTS, delete_snapshots_after, read_settings_json, write_settings_json


def test_training_a_finished_run_changes_nothing(get_run, store, capsys):
    run = get_run("body")
    log_before = (run / "train.log").read_text()
    run_cli("train", "body", store, "--out", run, *SHORT_RUN_ARGUMENTS)
    assert "has already finished" in capsys.readouterr().err
    assert (run / "train.log").read_text() == log_before


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_caffe_resumes_after_a_signal_in_moved_directories(caffe, store, tmp_path, stop_signal, capsys):
    store_copy = shutil.copytree(store, tmp_path / "data")
    run = tmp_path / "run"
    process = start_cli("train", "body", store_copy, "--out", run, *LONG_RUN_ARGUMENTS)
    wait_until((run / "snapshots/mscan_iter_10.solverstate").exists, process)
    process.send_signal(stop_signal)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert "unfinished run" in run_cli_expecting_error("extract", run, tmp_path, "--out", tmp_path / "f.h5")

    moved_store = store_copy.rename(tmp_path / 'a "b", é')
    moved_run = run.rename(tmp_path / 'it\'s "moved", é')
    run_cli("train", "body", moved_store, "--out", moved_run, *LONG_RUN_ARGUMENTS)
    first_iteration = int(capsys.readouterr().err.partition("Resuming at iteration ")[2].split()[0])
    assert 5 <= first_iteration < 40
    assert list(read_log(moved_run / "train.log").loss) == list(range(41))
    assert load_model(moved_run).settings.recipe.iterations == 40


def test_resumed_torch_run_equals_an_uninterrupted_one_without_caffe(store, tmp_path, monkeypatch):
    monkeypatch.setenv("MSCAN_CAFFE", "/nonexistent")
    command = "train", "body", store, "--engine", "torch", "--device", "cpu", *LONG_RUN_ARGUMENTS, "--iterations", 80
    uninterrupted_run, resumed_run = tmp_path / "uninterrupted", tmp_path / "resumed"
    run_cli(*command, "--out", uninterrupted_run)
    process = start_cli(*command, "--out", resumed_run)
    wait_until((resumed_run / "snapshots/mscan_iter_5.solverstate").exists, process)
    process.terminate()
    process.communicate()
    assert not (resumed_run / "model.caffemodel").exists()
    run_cli(*command, "--out", resumed_run)
    assert load_model(resumed_run).sha256 == load_model(uninterrupted_run).sha256
    assert list(read_log(resumed_run / "train.log").accuracy) == [50]


def test_each_engine_resumes_the_other_and_skips_truncated_snapshots(caffe, store, tmp_path, capsys):
    command = "train", "body", store, "--out", tmp_path, *SHORT_RUN_ARGUMENTS, "--dropout", 0
    run_cli(*command)
    expected_bias = load_model(tmp_path).weights["fc_body"][1]
    delete_snapshots_after(tmp_path, 3)
    for name in ("3.solverstate", "2.caffemodel"):
        path = tmp_path / f"snapshots/mscan_iter_{name}"
        path.write_bytes(path.read_bytes()[:-5000])
    run_cli(*command, "--engine", "torch")
    assert capsys.readouterr().err.count("Skipping a snapshot") == 2

    delete_snapshots_after(tmp_path, 3)
    run_cli(*command)
    segments = [tuple(segment.values()) for segment in read_settings_json(tmp_path)["stretches"]]
    assert segments == [(0, "caffe", "fp32"), (1, "torch", "fp32"), (3, "caffe", "fp32")]
    assert compute_relative_error(load_model(tmp_path).weights["fc_body"][1], expected_bias) < 0.01


def test_settings_without_the_later_recipe_fields_resume(get_run, store, tmp_path):
    run = shutil.copytree(get_run("body"), tmp_path / "run")
    delete_snapshots_after(run, 3)
    settings = read_settings_json(run)
    original_fields = "model iterations rate step batch_size dropout inside_weight theta_start seed"
    settings["recipe"] = {name: settings["recipe"][name] for name in original_fields.split()}
    write_settings_json(run, settings)
    run_cli("train", "body", store, "--out", run, *SHORT_RUN_ARGUMENTS)
    assert load_model(run).settings == load_model(get_run("body")).settings


@pytest.mark.parametrize(
    ("model", "options", "expected_message"),
    [
        ("body", ["--iterations", 3], "iterations=4, but --iterations is 3"),
        ("body", ["--label-smoothing", 0.1], "label_smoothing=0.0, but --label-smoothing is 0.1"),
        ("part", [], "model=body, but MODEL is part"),
        ("body", ["--weights", "market1501-body"], "other initial weights"),
    ],
)
def test_resuming_with_other_settings_is_rejected(get_run, store, model, options, expected_message):
    command = "train", model, store, "--out", get_run("body"), *SHORT_RUN_ARGUMENTS, *options
    assert expected_message in run_cli_expecting_error(*command)


def test_resuming_on_another_store_is_rejected(get_run, market, tmp_path):
    run_cli("prepare", "market1501", market, "--out", tmp_path, "--seed", 2)
    message = run_cli_expecting_error("train", "body", tmp_path, "--out", get_run("body"), *SHORT_RUN_ARGUMENTS)
    assert "contains a run with store fingerprint" in message


def test_output_directory_with_other_files_is_rejected(store, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "not a run directory" in run_cli_expecting_error("train", "body", store, "--out", tmp_path)


def test_run_locked_by_another_process_is_rejected(get_run, store, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "LOCK_TIMEOUT_SECONDS", 0)
    run = shutil.copytree(get_run("body"), tmp_path / "run")
    delete_snapshots_after(run, 2)
    log_before = (run / "train.log").read_text()
    with FileLock(run / ".lock"):
        message = run_cli_expecting_error("train", "body", store, "--out", run, *SHORT_RUN_ARGUMENTS)
    assert "is being trained by another process" in message
    assert (run / "train.log").read_text() == log_before
