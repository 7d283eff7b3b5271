"""``mscan prepare --holdout-identities``."""

import shutil

import numpy as np
import pytest

from mscan.data_prep.datasets import read_dataset
from mscan.data_prep.errors import MscanError
from mscan.data_prep.images import load_pixels
from mscan.data_prep.specs import DatasetConfig
from mscan.data_prep.store import open_store
from tests import layouts
from tests.data_prep.support import read_manifest, read_subset
from tests.support import run_cli, run_cli_expecting_error


def prepare_with_holdout(source, output_path, *options, dataset_name="market1501"):
    run_cli("prepare", dataset_name, source, "--out", output_path, "--holdout-identities", 2, *options)
    return open_store(output_path)


def get_prepare_error(dataset_name, source, tmp_path, identity_count=2):
    argv = "prepare", dataset_name, source, "--out", tmp_path / "store", "--holdout-identities", identity_count
    message = run_cli_expecting_error(*argv)
    assert not (tmp_path / "store").exists()
    return message


@pytest.mark.parametrize("seed", [1, 2])
def test_identities_are_a_prefix_of_the_seeded_permutation(market, tmp_path, seed):
    prepare_with_holdout(market, tmp_path, "--seed", seed)
    order = np.random.RandomState(seed).permutation([1, 2, 3, 4, 5, 6]).tolist()
    manifest = read_manifest(tmp_path)
    assert manifest["holdout_identities"] == sorted(order[:2])
    assert manifest["label_map"] == sorted(order[2:])
    assert manifest["counts"] == {"train": 20, "val": 4, "holdout": 12}


@pytest.mark.parametrize("store_format", ["lmdb", "hdf5"])
def test_holdout_has_the_pixels_pids_and_cameras_of_its_images(market, tmp_path, store_format):
    holdout = prepare_with_holdout(market, tmp_path, "--format", store_format).open_holdout()
    dataset = read_dataset(market, DatasetConfig("market1501"))
    train = dataset.subsets["train"]
    expected = train.select_rows(np.isin(train.pids, read_manifest(tmp_path)["holdout_identities"]))
    assert np.array_equal(holdout.pids, expected.pids)
    assert np.array_equal(holdout.cameras, expected.cameras)
    expected_pixels = load_pixels(dataset.source, expected.names, (160, 64))
    assert np.array_equal(holdout.read_pixels(np.arange(len(holdout))), expected_pixels)


def test_no_holdout_image_is_in_train_or_val(market, tmp_path):
    prepare_with_holdout(market, tmp_path)
    images = [image for subset in ("train", "val", "holdout") for image in read_subset(tmp_path, subset)[0]]
    assert len({image.tobytes() for image in images}) == len(images) == 36


def test_identity_names_exclude_the_holdout(tmp_path):
    source = layouts.write_identity_directories(tmp_path / "images", names="abcdefgh")
    store = prepare_with_holdout(source, tmp_path / "store", dataset_name="folder")
    holdout_names = read_manifest(tmp_path / "store")["holdout_identities"]
    assert len(store.identity_names) == len(holdout_names) == 2
    assert not set(store.identity_names) & set(holdout_names)
    assert len(set(store.open_holdout().cameras)) == 8  # Each distinct file is its own camera.


def test_overwrite_replaces_a_store_with_a_holdout(market, store, tmp_path):
    assert prepare_with_holdout(market, tmp_path).fingerprint != read_manifest(store)["fingerprint"]
    run_cli("prepare", "market1501", market, "--out", tmp_path, "--overwrite")
    assert read_manifest(tmp_path) == read_manifest(store)


@pytest.mark.parametrize("identity_count", [1, 5, 7])
def test_count_must_leave_two_identities_on_each_side(market, tmp_path, identity_count):
    assert "has 6 training identities" in get_prepare_error("market1501", market, tmp_path, identity_count)


def test_holdout_without_a_cross_camera_match_is_rejected(market, tmp_path):
    source = shutil.copytree(market, tmp_path / "market")
    for path in source.glob("bounding_box_train/*_c[23]*"):
        path.unlink()
    assert "no identity with images from two cameras" in get_prepare_error("market1501", source, tmp_path)


def test_dataset_with_splits_is_rejected(tmp_path):
    assert "does not apply to viper" in get_prepare_error("viper", layouts.write_viper(tmp_path / "viper"), tmp_path)


def test_missing_labels_file_is_reported_on_opening(market, tmp_path):
    prepare_with_holdout(market, tmp_path)
    (tmp_path / "holdout_labels.h5").unlink()
    with pytest.raises(MscanError, match=r"is damaged .*holdout_labels\.h5"):
        open_store(tmp_path)
