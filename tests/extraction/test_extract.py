import shutil
import signal

import h5py
import numpy as np
import pytest

from mscan.data_prep.datasets import read_dataset
from mscan.data_prep.images import load_pixels
from mscan.data_prep.specs import DatasetConfig
from mscan.tools.api import Extractor
from mscan.tools.extraction.job import ExtractJob
from tests import layouts
from tests.support import (
    compute_relative_error,
    evaluate_features,
    read_hdf5_dataset,
    run_cli,
    run_cli_expecting_error,
    run_cli_with_file_size_limit,
    run_in_pycaffe,
    start_cli,
    wait_until,
)


@pytest.mark.parametrize("model", ["fusion", "plus"])
def test_features_equal_those_of_a_plain_pycaffe_loop(get_run, get_features, market, model):
    code = """
    net = caffe.Net(args[0] + "/deploy.prototxt", caffe.TEST, weights=args[0] + "/model.caffemodel")
    net.blobs["data"].reshape(*inputs["pixels"].shape)
    outputs.update(net.forward(data=(inputs["pixels"] - np.reshape([104, 117, 123], (3, 1, 1))) / 256))
    """
    dataset = read_dataset(market, DatasetConfig("market1501"))
    pixels = load_pixels(dataset.source, dataset.subsets["query"].names, (160, 64))
    expected = run_in_pycaffe(code, get_run(model), pixels=pixels)["feature"]
    assert compute_relative_error(read_hdf5_dataset(get_features(model), "query/features"), expected) < 1e-5


def test_features_file_has_the_documented_format(get_features):
    with h5py.File(get_features("fusion"), "r") as file:
        assert (file.attrs["protocol"], file.attrs["format_version"]) == ("market1501", 1)
        row_counts = {name: len(group["features"]) for name, group in file.items()}
        assert row_counts == {"query": 8, "gallery": 14, "multi_query": 16}
        assert file["query/names"].asstr()[0] == "query/0007_c1s1_000001_00.jpg"
        assert file["query/pids"][:3].tolist() == [7, 7, 8]
        assert file["query/cameras"][:3].tolist() == [1, 2, 1]


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize("engine", ["caffe", "torch"])
def test_features_do_not_depend_on_batch_size(get_run, get_features, market, tmp_path, engine, batch_size):
    options = "--batch-size", batch_size, "--engine", engine
    run_cli("extract", get_run("body"), market, "--out", tmp_path / "f.h5", *options)
    actual, expected = (
        read_hdf5_dataset(path, "gallery/features") for path in (tmp_path / "f.h5", get_features("body"))
    )
    assert compute_relative_error(actual, expected) < 1e-5


def test_missing_source_is_rejected(get_run, tmp_path):
    message = run_cli_expecting_error("extract", get_run("body"), tmp_path / "images", "--out", tmp_path / "f.h5")
    assert "images does not exist" in message


def test_truncated_image_is_named_and_leaves_no_file(get_run, market, tmp_path):
    images = shutil.copytree(market / "query", tmp_path / "images")
    (images / "z.jpg").write_bytes(next(images.iterdir()).read_bytes()[:900])
    message = run_cli_expecting_error("extract", get_run("body"), images, "--out", tmp_path / "out/f.h5")
    assert "z.jpg cannot be read" in message
    assert not list(tmp_path.glob("out/*"))


def test_incomplete_dataset_is_rejected(get_run, market, tmp_path):
    source = shutil.copytree(market, tmp_path / "market", ignore=shutil.ignore_patterns("bounding_box_test"))
    message = run_cli_expecting_error("extract", get_run("body"), source, "--out", tmp_path / "f.h5")
    assert "is not Market-1501: expected" in message


# The first 12 bytes are the net's name, and form a valid message.
@pytest.mark.parametrize("size", [0, 12, 1_000_000])
def test_truncated_weights_are_rejected(get_run, market, tmp_path, size):
    run = shutil.copytree(get_run("body"), tmp_path / "run", ignore=shutil.ignore_patterns("snapshots"))
    (run / "model.caffemodel").write_bytes((run / "model.caffemodel").read_bytes()[:size])
    assert "model.caffemodel is truncated" in run_cli_expecting_error(
        "extract", run, market, "--out", tmp_path / "f.h5"
    )


def test_existing_output_is_replaced_only_with_overwrite(get_run, market, tmp_path):
    output_path = tmp_path / "f.h5"
    output_path.write_text("existing")
    command = "extract", get_run("body"), market / "query", "--out", output_path
    assert "--overwrite" in run_cli_expecting_error(*command)
    assert output_path.read_text() == "existing"
    run_cli(*command, "--overwrite")
    assert h5py.is_hdf5(output_path)


# The first limit is reached in the journal, the second in the HDF5 file.
@pytest.mark.parametrize("size", [8_000, 22_000])
def test_full_disk_is_one_line_and_leaves_no_file(get_run, market, tmp_path, size):
    command = "extract", get_run("body"), market, "--out", tmp_path / "f.h5", "--engine", "torch"
    expected_message = f"mscan: cannot write {tmp_path / 'f.h5'}: File too large"
    assert run_cli_with_file_size_limit(size, *command) == (expected_message, 1)
    assert not list(tmp_path.iterdir())


def test_job_is_done_only_for_the_model_that_made_the_output(get_run, get_features, market, tmp_path):
    def is_done(model):
        return ExtractJob(model=str(model), source=market, output_path=get_features("body")).is_done()

    assert is_done(get_run("body"))
    assert not is_done(get_run("part"))
    assert not is_done(tmp_path / "untrained")


@pytest.fixture(scope="module", params=["mean", "max"])
def mars_extraction(request, tmp_path_factory, get_run):
    """The dataset's path, the features file and the pooling."""
    directory = tmp_path_factory.mktemp("mars")
    source = layouts.write_mars(directory / "mars")
    options = "--pooling", request.param, "--batch-size", 3, "--engine", "torch"
    run_cli("extract", get_run("body"), source, "--out", directory / "f.h5", *options)
    return source, directory / "f.h5", request.param


def test_mars_tracklet_pools_all_its_frames(get_run, mars_extraction):
    source, features_path, pooling = mars_extraction
    with Extractor(get_run("body"), engine="torch") as extractor:
        frame_features = extractor.features(sorted(source.glob("bbox_test/0002/0002C2T0003*")))
    expected = getattr(frame_features, pooling)(0)
    assert compute_relative_error(read_hdf5_dataset(features_path, "gallery/features")[8], expected) < 1e-5


def test_mars_queries_stay_in_the_gallery(mars_extraction):
    _, features_path, _ = mars_extraction
    expected = read_hdf5_dataset(features_path, "gallery/features")[[6, 8, 9, 14]]
    assert np.array_equal(read_hdf5_dataset(features_path, "query/features"), expected)


def test_mars_includes_training_tracklets_for_xqda(mars_extraction):
    _, features_path, _ = mars_extraction
    assert len(read_hdf5_dataset(features_path, "train/features")) == 16
    assert {"single_query", "multi_query"} <= set(evaluate_features(features_path, "--metric", "xqda"))


def start_extraction(command, output_path):
    """Start an extraction, and return its process once the journal has some rows."""
    process = start_cli(*command, "--out", output_path)
    wait_until(lambda: any(path.stat().st_size > 1000 for path in output_path.parent.glob(".*.partial")), process)
    return process


@pytest.mark.parametrize("has_changed_image", [False, True])
def test_killed_extraction_resumes_unless_an_image_has_changed(get_run, tmp_path, capsys, has_changed_image):
    source = layouts.write_mars(tmp_path / "mars")
    command = "extract", get_run("body"), source, "--batch-size", 1
    resumed_path, uninterrupted_path = tmp_path / "resumed.h5", tmp_path / "uninterrupted.h5"
    process = start_extraction(command, resumed_path)
    process.kill()
    process.communicate()
    assert not resumed_path.exists()
    if has_changed_image:
        layouts.write_noise_image(source / "bbox_train/0001/0001C1T0001F001.jpg")
    run_cli(*command, "--out", resumed_path)
    assert ("Resuming at image" in capsys.readouterr().err) != has_changed_image
    run_cli(*command, "--out", uninterrupted_path)
    for name in ("train/features", "gallery/features"):
        assert np.array_equal(read_hdf5_dataset(resumed_path, name), read_hdf5_dataset(uninterrupted_path, name))
    assert not list(tmp_path.glob(".*"))


def test_second_extraction_to_the_same_output_is_rejected(get_run, tmp_path):
    command = "extract", get_run("body"), layouts.write_mars(tmp_path / "mars"), "--batch-size", 1
    with start_extraction(command, tmp_path / "f.h5") as process:
        process.send_signal(signal.SIGSTOP)
        try:
            assert "another process" in run_cli_expecting_error(*command, "--out", tmp_path / "f.h5")
        finally:
            process.send_signal(signal.SIGCONT)
        assert process.wait() == 0
    assert len(read_hdf5_dataset(tmp_path / "f.h5", "train/features")) == 16
