"""The commands and the API on a GPU, against files that real Caffe wrote."""

import shutil

import numpy as np
import pytest
import torch

from mscan.tools.api import Extractor, MscanError
from tests.support import REPOSITORY_ROOT, compute_relative_error, read_hdf5_dataset, run_cli

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

FIXTURES = REPOSITORY_ROOT / "tests/fixtures"
GPU_OPTIONS = ["--engine", "torch", "--device", "cuda"]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
@pytest.mark.parametrize("model", ["market1501-body", "market1501-part", "market1501-fusion"])
def test_api_features_equal_caffes(model, precision, tolerance):
    with (
        np.load(FIXTURES / "expected_features.npz") as expected,
        Extractor(model, "torch", "cuda", precision) as extractor,
    ):
        assert compute_relative_error(extractor.features(list(expected["images"])), expected[model]) < tolerance


def test_extracted_rows_equal_caffes(tmp_path):
    paths = tmp_path / "features.h5", FIXTURES / "features.h5"
    run_cli("extract", "market1501-part", FIXTURES / "market", "--out", paths[0], *GPU_OPTIONS)
    for name in ("gallery/features", "gallery/thetas"):
        assert compute_relative_error(*(read_hdf5_dataset(path, name) for path in paths)) < 1e-4


def test_api_reports_out_of_memory():
    images = [np.zeros((160, 64, 3), np.uint8)] * 1024
    with Extractor("market1501-body", "torch", "cuda") as extractor:
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(2**26 / torch.cuda.mem_get_info()[1])
        try:
            with pytest.raises(MscanError, match="cuda:0 is out of memory"):
                extractor.features(images)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


def resume_caffes_run(run, *options):
    run_cli("train", "mscan-1", FIXTURES / "store", "--out", run, "--iterations", 12, "--batch-size", 8, *options)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_train_resumes_from_caffes_snapshot(tmp_path, capsys, precision):
    run = shutil.copytree(FIXTURES / "interrupted_run", tmp_path / "run")
    resume_caffes_run(run, *GPU_OPTIONS, "--precision", precision)
    assert "Resuming at iteration 2 " in capsys.readouterr().err
    assert "Iteration 11 (" in (run / "train.log").read_text()
    assert (run / "model.caffemodel").is_file()


def test_caffe_resumes_from_a_gpu_snapshot(caffe, tmp_path, capsys):
    run = shutil.copytree(FIXTURES / "interrupted_run", tmp_path / "run")
    resume_caffes_run(run, *GPU_OPTIONS)
    for path in [run / "model.caffemodel", *run.glob("snapshots/mscan_iter_12.*")]:
        path.unlink()
    resume_caffes_run(run)
    assert "Resuming at iteration 11 " in capsys.readouterr().err
    assert (run / "model.caffemodel").is_file()
