import json
import shutil

import numpy as np
import pytest

from mscan.data_prep.datasets import read_dataset
from mscan.data_prep.preparation import write_store
from mscan.data_prep.specs import DatasetConfig
from mscan.data_prep.store import open_store
from tests.data_prep.support import read_manifest, read_subset
from tests.support import run_cli, run_cli_expecting_error, run_cli_with_file_size_limit

STORE_FORMATS = ["lmdb", "hdf5"]


@pytest.fixture
def market_copy(market, tmp_path):
    return shutil.copytree(market, tmp_path / 'it\'s "quoted", é' / "Market-1501-v15.09.15")


@pytest.fixture
def store_copy(store, tmp_path):
    return shutil.copytree(store, tmp_path / "store")


def get_prepare_error(source, output_path, *options):
    return run_cli_expecting_error("prepare", "market1501", source, "--out", output_path, *options)


def test_one_image_of_each_identity_is_for_validation(store):
    train_pixels, train_labels = read_subset(store, "train")
    validation_pixels, validation_labels = read_subset(store, "val")
    assert sorted(validation_labels) == list(range(6))
    assert np.bincount(train_labels).tolist() == [5] * 6
    assert len({image.tobytes() for image in (*train_pixels, *validation_pixels)}) == 36


def test_label_map_lists_the_pids(store):
    assert read_manifest(store)["label_map"] == [1, 2, 3, 4, 5, 6]


def test_records_are_shuffled(store):
    _, labels = read_subset(store, "train")
    assert list(labels) != sorted(labels)


@pytest.mark.parametrize("store_format", STORE_FORMATS)
def test_store_reports_its_image_size(market, tmp_path, store_format):
    dataset = read_dataset(market, DatasetConfig("market1501"))
    write_store(dataset, tmp_path, store_format=store_format, image_size=(256, 128))
    assert open_store(tmp_path).image_size == (256, 128)


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("store_format", STORE_FORMATS)
def test_fingerprint_ignores_os_metadata_suffixes_and_enclosing_directories(
    market_copy, store, tmp_path, is_zipped, store_format
):
    first_image, second_image = sorted((market_copy / "bounding_box_train").iterdir())[:2]
    for name in ("Thumbs.db", f"._{first_image.name}", ".DS_Store"):
        first_image.with_name(name).write_bytes(b"\0metadata")
    source = market_copy.parent
    (source / "__MACOSX/x/bounding_box_train").mkdir(parents=True)
    first_image.rename(first_image.with_suffix(".JPG"))
    second_image.rename(f"{second_image}.jpg")
    if is_zipped:
        source = shutil.make_archive(tmp_path / "market", "zip", tmp_path, source.name)
    output_path = tmp_path / "a 'store', é"
    run_cli("prepare", "market1501", source, "--out", output_path, "--format", store_format)
    assert read_manifest(output_path)["fingerprint"] == read_manifest(store)["fingerprint"]


def test_counts_that_differ_from_the_release_are_reported(market_copy, tmp_path, capsys):
    (market_copy / "SYNTHETIC.txt").unlink()
    run_cli("prepare", "market1501", market_copy, "--out", tmp_path / "store")
    assert "images in bounding_box_train: 36 here, 12,936 in the official Market-1501" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "cause"), [("0001_c1s1_999999_00.jpg", "is corrupt"), ("holiday.jpg", "is not named like")]
)
def test_bad_file_is_named_and_leaves_no_output(market_copy, tmp_path, name, cause):
    (market_copy / "bounding_box_train" / name).write_bytes(b"not an image")
    assert f"{name} {cause}" in get_prepare_error(market_copy, tmp_path / "output/store")
    assert not list(tmp_path.glob("output/*"))


def test_missing_source_is_named(tmp_path):
    assert "missing does not exist" in get_prepare_error(tmp_path / "missing", tmp_path / "store")


def test_wrong_layout_error_lists_expected_and_actual_directories(market_copy, tmp_path):
    shutil.rmtree(market_copy / "query")
    message = get_prepare_error(market_copy, tmp_path / "store")
    assert "query/; found bounding_box_test/, bounding_box_train/, gt_bbox/" in message


def test_existing_store_requires_overwrite(market, store, store_copy):
    assert "--overwrite" in get_prepare_error(market, store_copy, "--seed", 2)
    assert read_manifest(store_copy) == read_manifest(store)


def test_overwrite_replaces_a_store(market, store, store_copy):
    run_cli("prepare", "market1501", market, "--out", store_copy, "--seed", 2, "--overwrite")
    assert read_manifest(store_copy)["fingerprint"] != read_manifest(store)["fingerprint"]


def test_overwrite_rejects_a_store_with_foreign_files(market, store_copy):
    (store_copy / "notes.txt").touch()
    assert "notes.txt" in get_prepare_error(market, store_copy, "--overwrite")
    assert (store_copy / "notes.txt").exists()


def test_overwrite_rejects_a_directory_that_is_not_a_store(market, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "not a prepared store" in get_prepare_error(market, tmp_path, "--overwrite")


@pytest.mark.parametrize("size_limit", [1_000, 200_000])
@pytest.mark.parametrize("store_format", STORE_FORMATS)
def test_full_disk_gives_one_line_and_leaves_no_output(market, tmp_path, store_format, size_limit):
    argv = "prepare", "market1501", market, "--out", tmp_path / "store", "--format", store_format
    message, status = run_cli_with_file_size_limit(size_limit, *argv)
    assert status == 1
    assert message.startswith(f"mscan: cannot write {tmp_path / 'store'}: ")
    assert "\n" not in message
    assert not list(tmp_path.iterdir())


def test_truncated_store_is_rejected(store_copy, tmp_path):
    with (store_copy / "train_lmdb/data.mdb").open("r+b") as file:
        file.truncate(100_000)
    assert "data.mdb is truncated" in run_cli_expecting_error("train", "body", store_copy, "--out", tmp_path / "run")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"counts": {"train": "30"}}, "is damaged (Expected `int`, got `str`"),
        ({"counts": {}}, "the counts of train and val"),
        ({"counts": {"train": 31, "val": 6}}, "expected 31 records, found 30"),
        ({"dataset": {"name": "other"}}, "unknown dataset 'other'"),
    ],
)
def test_invalid_manifest_is_rejected(store_copy, tmp_path, overrides, cause):
    (store_copy / "manifest.json").write_text(json.dumps(read_manifest(store_copy) | overrides))
    assert cause in run_cli_expecting_error("train", "body", store_copy, "--out", tmp_path / "run")
