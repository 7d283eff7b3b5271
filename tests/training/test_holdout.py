import json
import shutil

import numpy as np
import pytest

from mscan.data_prep.errors import MscanError
from mscan.tools.api import Extractor
from mscan.tools.progress import Progress
from mscan.tools.runs.directory import RunDirectory
from mscan.tools.training.holdout import HoldoutEvaluator
from tests.support import SHORT_RUN_ARGUMENTS, run_cli
from tests.training.support import delete_snapshots_after

RUN_ARGUMENTS = [*SHORT_RUN_ARGUMENTS, "--iterations", 5, "--snapshot-every", 2]


@pytest.fixture(scope="module")
def holdout_store(create_once, market):
    options = "--holdout-identities", 3
    return create_once("holdout_store", lambda path: run_cli("prepare", "market1501", market, "--out", path, *options))


@pytest.fixture(scope="module")
def get_holdout_run(create_once, caffe, holdout_store):
    def get_engine_run(engine):
        command = "train", "body", holdout_store, *RUN_ARGUMENTS, "--engine", engine
        return RunDirectory(create_once(f"holdout-{engine}", lambda path: run_cli(*command, "--out", path)))

    return get_engine_run


def compute_reference_scores(features, pids, cameras):
    """Return rank-1 and mAP in percent, with the trapezoidal AP of Market-1501's evaluation code."""
    features = features / np.linalg.norm(features, axis=1, keepdims=True)
    first_matches, average_precisions = [], []
    for feature, pid, camera in zip(features, pids, cameras, strict=True):
        order = np.argsort(np.linalg.norm(features - feature, axis=1))
        is_match = [pids[index] == pid for index in order if (pids[index], cameras[index]) != (pid, camera)]
        precisions = np.r_[1, np.cumsum(is_match) / np.arange(1, len(is_match) + 1)]
        first_matches.append(is_match[0])
        average_precisions.append(np.mean(((precisions[:-1] + precisions[1:]) / 2)[is_match]))
    return 100 * np.mean(first_matches), 100 * np.mean(average_precisions)


@pytest.mark.parametrize("engine", ["caffe", "torch"])
def test_scores_are_logged_at_each_validation_and_at_the_end(get_holdout_run, engine):
    log = get_holdout_run(engine).read_log()
    assert list(log.accuracy) == [2, 4]
    assert list(log.holdout_rank1) == list(log.holdout_map) == [2, 4, 5]


@pytest.mark.parametrize("engine", ["caffe", "torch"])
def test_logged_scores_equal_a_reference_on_the_source_images(get_holdout_run, holdout_store, market, engine):
    run = get_holdout_run(engine)
    training_pids = json.loads((holdout_store / "manifest.json").read_text())["label_map"]
    paths = [
        path for path in sorted((market / "bounding_box_train").iterdir()) if int(path.name[:4]) not in training_pids
    ]
    pids, cameras = [path.name[:4] for path in paths], [path.name[5:7] for path in paths]
    assert len(set(pids)) == 3
    log = run.read_log()
    for iteration in (2, 5):
        with Extractor(run.get_snapshot_path(iteration), engine) as extractor:
            expected = compute_reference_scores(extractor.features(paths).astype(float), pids, cameras)
        assert (log.holdout_rank1[iteration], log.holdout_map[iteration]) == pytest.approx(expected, abs=0.01)


def test_resumed_run_scores_the_snapshot_that_it_had_not_scored(get_holdout_run, holdout_store, tmp_path, monkeypatch):
    statuses = []
    monkeypatch.setattr(Progress, "update", lambda _, count, status="": statuses.append(status))
    original_run = get_holdout_run("caffe")
    run = RunDirectory(shutil.copytree(original_run.path, tmp_path / "run"))
    delete_snapshots_after(run.path, 4)
    run.log_path.write_text(run.log_path.read_text().partition("Iteration 4, held-out")[0])
    run_cli("train", "body", holdout_store, "--out", run.path, *RUN_ARGUMENTS)
    assert list(run.read_log().holdout_map) == [2, 4, 5]
    expected_map = original_run.read_log().holdout_map[4]
    assert run.read_log().holdout_map[4] == expected_map
    assert any(status.endswith(f"mAP {expected_map:.1f}") for status in statuses)


def test_scoring_failure_does_not_stop_the_training(caffe, holdout_store, tmp_path, monkeypatch, capsys):
    def raise_out_of_memory(*_):
        raise MscanError("cuda:0 is out of memory")

    monkeypatch.setattr(HoldoutEvaluator, "compute_scores", raise_out_of_memory)
    run_cli("train", "body", holdout_store, "--out", tmp_path, *RUN_ARGUMENTS)
    assert "Cannot score the held-out identities at iteration 2: cuda:0 is out of memory" in capsys.readouterr().err
    assert RunDirectory(tmp_path).is_finished()


def test_store_without_held_out_identities_logs_no_scores(get_run):
    assert RunDirectory(get_run("body")).read_log().holdout_map == {}
