"""Files written by commit 52479d7 open, resume and score as they did. See fixtures/README.md."""

import json
import shutil

import numpy as np
import pytest

from mscan.data_prep.store import open_store
from mscan.tools.api import Extractor
from tests.support import REPOSITORY_ROOT, compute_relative_error, evaluate_features, read_hdf5_dataset, run_cli

FIXTURES = REPOSITORY_ROOT / "tests/fixtures"
EXPECTED_SCORES = json.loads((FIXTURES / "scores.json").read_text())


@pytest.fixture(scope="module")
def expected():
    with np.load(FIXTURES / "expected_features.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize("engine", ["caffe", "torch"])
@pytest.mark.parametrize("model", ["market1501-body", "market1501-part", "market1501-fusion"])
def test_shipped_model_outputs_are_unchanged(caffe, expected, model, engine):
    images = list(expected["images"])
    with Extractor(model, engine=engine, device="cpu") as extractor:
        assert compute_relative_error(extractor.features(images), expected[model]) < 1e-4
        if f"{model}-boxes" in expected:
            np.testing.assert_allclose(extractor.part_boxes(images), expected[f"{model}-boxes"], atol=1e-4)


def test_earlier_store_opens():
    store = open_store(FIXTURES / "store")
    assert (store.info.class_count, store.info.validation_image_count, store.image_size) == (3, 3, (160, 64))
    assert store.holdout_image_count == 0


def test_prepare_writes_the_same_manifest_and_fingerprint(tmp_path):
    run_cli("prepare", "market1501", FIXTURES / "market", "--out", tmp_path)
    actual, expected = (json.loads((store / "manifest.json").read_text()) for store in (tmp_path, FIXTURES / "store"))
    del actual["notes"], expected["notes"]  # Their wording may change.
    assert actual == expected


def test_earlier_run_resumes_to_the_same_model(caffe, expected, tmp_path, capsys):
    run = shutil.copytree(FIXTURES / "interrupted_run", tmp_path / "run")
    run_cli("train", "mscan-1", FIXTURES / "store", "--out", run, "--iterations", 12, "--batch-size", 8)
    assert "Resuming at iteration 2 " in capsys.readouterr().err
    with Extractor(run) as extractor:
        features = extractor.features(list(expected["images"]))
    # The error is 0.0007 under other BLAS kernels, and 0.9 for the snapshot that the run resumes from.
    assert compute_relative_error(features, expected["resumed_run"]) < 0.01


@pytest.mark.parametrize("options", EXPECTED_SCORES)
def test_earlier_features_file_has_the_same_scores(options):
    actual = evaluate_features(FIXTURES / "features.h5", *options.split())
    for query_mode, scores in EXPECTED_SCORES[options].items():
        for key, value in scores.items():
            assert actual[query_mode][key] == pytest.approx(value), (query_mode, key)


def test_extract_writes_the_same_rows(caffe, tmp_path):
    paths = tmp_path / "features.h5", FIXTURES / "features.h5"
    run_cli("extract", "market1501-part", FIXTURES / "market", "--with-train", "--out", paths[0])
    for group in ("train", "query", "gallery", "multi_query"):
        for name in ("names", "pids", "cameras"):
            assert np.array_equal(*(read_hdf5_dataset(path, f"{group}/{name}") for path in paths))
        for name in ("features", "thetas"):
            assert compute_relative_error(*(read_hdf5_dataset(path, f"{group}/{name}") for path in paths)) < 1e-4
