"""Reading, validating and writing features files."""

import os
from dataclasses import replace

import h5py
import numpy as np
import pytest

from mscan.data_prep.errors import MscanError
from mscan.tools.evaluation.features_file import (
    FeaturesAttributes,
    FeaturesFile,
    create_features_file,
    read_attributes,
)
from mscan.tools.runs.models import locate_model
from tests.support import evaluate_features, run_cli_expecting_error, write_features_file

ATTRIBUTES = FeaturesAttributes(protocol="mars", source=os.fsdecode(b"/data/caf\xe9"), notes="")
NAMES = ["a.jpg", "é/b.jpg", os.fsdecode(b"\xff.jpg")]
FEATURES = np.arange(1, 7, dtype=np.float32).reshape(3, 2)
THETAS = np.arange(36, dtype=np.float32).reshape(3, 3, 4)


def write_gallery(path, batches):
    with create_features_file(path, ATTRIBUTES) as writer:
        writer.add_group("gallery", np.array([5, 6, 7]), np.array([1, 2, 1]), NAMES, batches)
        writer.copy_rows("gallery", "query", np.array([2, 0]))
        writer.add_splits(np.array([[5, 7]]))
    return path


@pytest.fixture
def written_file(tmp_path):
    batches = [(FEATURES[:2], THETAS[:2]), (FEATURES[2:], THETAS[2:])]
    with FeaturesFile(write_gallery(tmp_path / "f.h5", batches)) as file:
        yield file


@pytest.fixture
def foreign_path(tmp_path):
    group = np.eye(2), [1, 2], [1, 2]
    return write_features_file(tmp_path / "f.h5", "viper", query=group, gallery=group)


def replace_dataset(path, name, value):
    with h5py.File(path, "a") as file:
        if name in file:
            del file[name]
        if value is not None:
            file[name] = value


def test_written_group_is_read_back(written_file):
    gallery = written_file.read_feature_set("gallery")
    assert np.array_equal(gallery.features, FEATURES)
    assert (gallery.pids.tolist(), gallery.cameras.tolist()) == ([5, 6, 7], [1, 2, 1])
    assert np.array_equal(written_file.read_thetas("gallery"), THETAS)
    assert written_file.read_names("gallery") == NAMES
    assert written_file.read_splits().tolist() == [[5, 7]]


def test_written_attributes_are_read_back(written_file):
    assert read_attributes(written_file.path) == ATTRIBUTES


def test_copied_group_holds_the_selected_rows(written_file):
    assert np.array_equal(written_file.read_feature_set("query").features, FEATURES[[2, 0]])
    assert written_file.read_names("query") == [NAMES[2], NAMES[0]]


@pytest.mark.parametrize("repeat_count", [0, 1, 1000])
def test_names_are_read_at_unsorted_and_repeated_indices(written_file, repeat_count):
    assert written_file.read_names("gallery", [2, 0, 2] * repeat_count) == [NAMES[2], NAMES[0], NAMES[2]] * repeat_count


@pytest.mark.parametrize("thetas", [None, np.empty((3, 0, 4))])
def test_model_without_parts_writes_no_thetas(tmp_path, thetas):
    with FeaturesFile(write_gallery(tmp_path / "f.h5", [(FEATURES, thetas)])) as file:
        assert file.read_thetas("gallery") is None


def test_writer_rejects_fewer_rows_than_pids(tmp_path):
    with pytest.raises(ValueError, match="3 pids, but batches has 2 rows"):
        write_gallery(tmp_path / "f.h5", [(FEATURES[:2], None)])


def test_model_is_located_only_while_its_weights_match():
    model = locate_model("market1501-body")
    attributes = replace(ATTRIBUTES, model="market1501-body", model_sha256=model.compute_sha256())
    assert attributes.locate_model() == model
    assert replace(attributes, model="market1501-part").locate_model() is None
    assert replace(attributes, model="deleted-run").locate_model() is None
    assert replace(attributes, model_sha256=None).locate_model() is None


def test_file_with_matlab_types_is_read(tmp_path):
    features, pids = np.eye(3, dtype=np.float16), np.array([[1.0], [2], [3]])
    groups = {"query": (features, pids, [1] * 3), "gallery": (features, pids, [2] * 3)}
    path = write_features_file(tmp_path / "f.h5", np.bytes_("market1501"), **groups)
    assert evaluate_features(path)["single_query"]["mAP"] == 100


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("gallery/features", [[1, 0], [np.nan, 1]], "gallery features of row 1 (gallery1) are NaN or infinite"),
        ("query/features", [[0, 0], [0, 1]], "query features of row 0 (query0) are all zero"),
        ("query/features", np.ones((2, 3)), "differ in length: query 3, gallery 2"),
        ("query/pids", [1], "query pids must be 2 integers"),
        ("gallery/cameras", None, "has no gallery/cameras"),
        ("query", None, "has no query group"),
        ("splits", np.empty((0, 2)), "splits must be pids of shape (splits, identities)"),
        ("splits", [[1, 2], [8, 9]], "split 2 has no query or no gallery row"),
    ],
)
def test_invalid_dataset_is_rejected_by_name(foreign_path, name, value, cause):
    replace_dataset(foreign_path, name, value)
    message = run_cli_expecting_error("evaluate", foreign_path)
    assert cause in message
    assert str(foreign_path) in message


@pytest.mark.parametrize(
    ("name", "value", "method", "cause"),
    [
        ("gallery/names", [b"a"], FeaturesFile.read_names, "must be 2 strings"),
        ("gallery/thetas", np.ones((2, 12)), FeaturesFile.read_thetas, "must be numbers of shape"),
        ("gallery/thetas", np.full((2, 3, 4), np.nan), FeaturesFile.read_thetas, "contains NaN"),
    ],
)
def test_invalid_optional_dataset_is_rejected_when_read(foreign_path, name, value, method, cause):
    replace_dataset(foreign_path, name, value)
    with FeaturesFile(foreign_path) as file, pytest.raises(MscanError, match=f"{name} {cause}"):
        method(file, "gallery")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("protocol", "duke", "protocol is 'duke'"), ("protocol", [], "lacks the root"), ("format_version", 2, "version")],
)
def test_invalid_attribute_is_rejected(foreign_path, name, value, cause):
    with h5py.File(foreign_path, "a") as file:
        file.attrs[name] = value
    assert cause in run_cli_expecting_error("evaluate", foreign_path)


def test_truncated_file_is_rejected(foreign_path):
    foreign_path.write_bytes(foreign_path.read_bytes()[:1000])
    assert "truncated" in run_cli_expecting_error("evaluate", foreign_path)
