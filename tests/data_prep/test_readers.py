import shutil

import h5py
import numpy as np
import pytest
import scipy.io

from mscan.data_prep.datasets import detect_dataset_name, read_dataset
from mscan.data_prep.errors import MscanError
from mscan.data_prep.images import convert_to_pixels
from mscan.data_prep.specs import DatasetConfig
from mscan.layers.records import RecordReader
from tests import layouts
from tests.data_prep.support import read_manifest, read_subset
from tests.support import run_cli, run_cli_expecting_error


@pytest.fixture(scope="module")
def cuhk03(tmp_path_factory):
    """The release directory, and the RGB images of each variant by name."""
    directory = tmp_path_factory.mktemp("cuhk03") / "cuhk03_release"
    return directory, layouts.write_cuhk03(directory)


def get_prepare_error(dataset_name, source, tmp_path):
    return run_cli_expecting_error("prepare", dataset_name, source, "--out", tmp_path / "store")


def test_market_junk_has_pid_minus_one_and_sorts_first(market):
    gallery = read_dataset(market, DatasetConfig("market1501")).subsets["gallery"]
    assert gallery.pids[:3].tolist() == [-1, 0, 7]
    assert gallery.cameras[2:5].tolist() == [1, 2, 3]


def test_digest_ignores_enclosing_directories_but_not_file_names(market, tmp_path):
    def compute_digest(path):
        return read_dataset(path, DatasetConfig("market1501")).compute_digest()

    market_copy = shutil.copytree(market, tmp_path / "outer/market")
    assert compute_digest(tmp_path) == compute_digest(market)
    min(market_copy.glob("query/*")).unlink()
    assert compute_digest(tmp_path) != compute_digest(market)


def test_layouts_are_detected(market, cuhk03, tmp_path):
    assert detect_dataset_name(market) == "market1501"
    assert detect_dataset_name(cuhk03[0]) == "cuhk03"
    assert detect_dataset_name(layouts.write_viper(tmp_path / "viper")) == "viper"
    assert detect_dataset_name(market / "query") == "images"


@pytest.mark.parametrize("variant", ["labeled", "detected"])
def test_cuhk03_trains_on_the_first_three_camera_pairs(cuhk03, variant):
    directory, images = cuhk03
    dataset = read_dataset(directory.parent, DatasetConfig("cuhk03", variant))
    assert dataset.subsets["train"].names == sorted(name for name in images[variant] if name[0] in "123")
    assert (8 in dataset.subsets["query"].pids) == (variant == "detected")


@pytest.mark.parametrize("variant", ["labeled", "detected"])
def test_cuhk03_images_are_transposed_to_rgb(cuhk03, variant):
    directory, images = cuhk03
    source = read_dataset(directory, DatasetConfig("cuhk03", variant)).source
    for name, rgb in images[variant].items():
        assert np.array_equal(source.load_image(name), rgb)


def test_cuhk03_splits_are_its_test_sets(cuhk03):
    dataset = read_dataset(cuhk03[0], DatasetConfig("cuhk03"))
    assert dataset.splits.tolist() == [[1, 6, 8], [2, 6, 8]]
    assert "splits: 2 here, 20 in the official CUHK03" in dataset.notes


def test_selected_split_separates_training_and_test_identities(cuhk03):
    dataset = read_dataset(cuhk03[0], DatasetConfig("cuhk03")).select_split(2)
    pids = {subset: set(images.pids) for subset, images in dataset.subsets.items()}
    assert pids == {"train": {1, 3, 4, 5, 7, 9}, "query": {2, 6, 8}, "gallery": {2, 6, 8}}
    assert dataset.splits.tolist() == [[2, 6, 8]]


@pytest.mark.parametrize("split", [0, 3])
def test_split_out_of_range_is_rejected(cuhk03, split):
    with pytest.raises(MscanError, match=f"has no split {split}; it has 2"):
        read_dataset(cuhk03[0], DatasetConfig("cuhk03")).select_split(split)


@pytest.mark.parametrize("store_format", ["lmdb", "hdf5"])
def test_cuhk03_store_has_each_image_once_and_excludes_test_identities(cuhk03, tmp_path, store_format):
    directory, images = cuhk03
    run_cli("prepare", "cuhk03", directory / "cuhk-03.mat", "--out", tmp_path, "--format", store_format)
    assert len(RecordReader(tmp_path, "all")) == 36
    identity_by_pixels = {
        convert_to_pixels(rgb, (160, 64)).tobytes(): name[:5] for name, rgb in images["detected"].items()
    }
    for split in (1, 2):
        identity_labels = set()
        for subset, expected_count in (("train", 18), ("val", 6)):
            pixels, labels = read_subset(tmp_path, subset, split)
            assert len(labels) == expected_count
            identities = [identity_by_pixels[image.tobytes()] for image in pixels]
            assert not set(identities) & {f"1_00{split}", "2_002", "3_001"}
            identity_labels.update(zip(identities, labels, strict=True))
        assert len(identity_labels) == 6


def test_cuhk03_new_protocol_follows_its_config_file(cuhk03):
    subsets = read_dataset(cuhk03[0], DatasetConfig("cuhk03-np")).subsets
    assert {name[0] for name in subsets["train"].names} == {"1", "3"}
    assert subsets["query"].pids.tolist() == [5, 6, 7, 10, 11, 12]
    assert len(subsets["gallery"].names) == 18


def test_cuhk03_file_with_other_variables_is_rejected(tmp_path):
    with h5py.File(tmp_path / "cuhk-03.mat", "w") as file:
        file["other"] = 1
    assert "expected detected and testsets; found other" in get_prepare_error("cuhk03", tmp_path, tmp_path)


def test_truncated_cuhk03_file_is_rejected(cuhk03, tmp_path):
    (tmp_path / "cuhk-03.mat").write_bytes((cuhk03[0] / "cuhk-03.mat").read_bytes()[:5000])
    assert "cuhk-03.mat is truncated" in get_prepare_error("cuhk03", tmp_path, tmp_path)


def test_mars_tables_are_one_based_and_inclusive(tmp_path):
    dataset = read_dataset(layouts.write_mars(tmp_path), DatasetConfig("mars"))
    gallery = dataset.subsets["gallery"]
    assert gallery.pids[0] == -1
    assert gallery.pids[dataset.query_indices].tolist() == [2, 2, 4, 6]
    assert gallery.cameras[dataset.query_indices].tolist() == [1, 2, 1, 2]
    assert gallery.names == sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("bbox_test/*/*"))
    assert all(name.endswith("F001.jpg") for name in gallery.get_row_names())


def test_mars_name_list_that_contradicts_the_table_is_rejected(tmp_path):
    list_path = layouts.write_mars(tmp_path) / "info/test_name.txt"
    list_path.write_text("\n".join(reversed(list_path.read_text().split())))
    with pytest.raises(MscanError, match=r"test_name\.txt: expected a name .* identity -1"):
        read_dataset(tmp_path, DatasetConfig("mars"))


def test_mars_table_with_other_variables_is_rejected(tmp_path):
    scipy.io.savemat(layouts.write_mars(tmp_path) / "info/tracks_train_info.mat", {"other": 1})
    with pytest.raises(MscanError, match="expected track_train_info; found other"):
        read_dataset(tmp_path, DatasetConfig("mars"))


def test_viper_manifest_has_the_seeded_splits(tmp_path):
    source = layouts.write_viper(tmp_path / "viper")
    run_cli("prepare", "viper", source, "--out", tmp_path / "store")
    splits = read_manifest(tmp_path / "store")["splits"]
    assert all(sorted(split["label_map"] + split["test_identities"]) == list(range(0, 24, 3)) for split in splits)
    assert splits[0]["counts"] == {"train": 8, "val": 0}
    test_identities = [split["test_identities"] for split in splits]
    assert test_identities == read_dataset(source, DatasetConfig("viper", seed=1)).splits.tolist()
    assert test_identities != read_dataset(source, DatasetConfig("viper", seed=2)).splits.tolist()


def test_viper_identity_without_both_views_is_rejected(tmp_path):
    source = layouts.write_viper(tmp_path / "viper")
    (source / "VIPeR/cam_b/003_180.bmp").unlink()
    assert "expected one image of identity 003; found 0" in get_prepare_error("viper", source, tmp_path)


def test_user_dataset_is_split_by_identity_and_every_query_has_a_match(tmp_path):
    layouts.write_identity_directories(tmp_path / "outer/identities")
    dataset = read_dataset(tmp_path / "outer", DatasetConfig("folder"))
    train, query, gallery = (dataset.subsets[subset] for subset in ("train", "query", "gallery"))
    assert sorted(dataset.identity_names.values()) == sorted(["Ana", "Bo b", "Chloé", "D'ar,cy", "0", "Fay"])
    assert [len(images.names) for images in (train, query, gallery)] == [12, 3, 9]
    assert not set(train.pids) & set(gallery.pids)
    assert set(query.pids) == set(gallery.pids)
    assert not set(query.cameras) & set(gallery.cameras)


def test_user_dataset_split_depends_on_the_seed(tmp_path):
    layouts.write_identity_directories(tmp_path)
    first, second = (read_dataset(tmp_path, DatasetConfig("folder", seed=seed)) for seed in (1, 5))
    assert first.subsets["query"].names != second.subsets["query"].names


def test_without_cameras_a_copy_of_the_query_is_junk(tmp_path):
    layouts.write_identity_directories(tmp_path / "gallery")
    (tmp_path / "query/Ana").mkdir(parents=True)
    shutil.copy(tmp_path / "gallery/Ana/IMG_2.PNG", tmp_path / "query/Ana/copy.png")
    subsets = read_dataset(tmp_path, DatasetConfig("folder")).subsets
    junk = subsets["gallery"].select_rows(subsets["gallery"].cameras == subsets["query"].cameras[0])
    assert junk.names == ["gallery/Ana/IMG_2.PNG"]


def test_user_dataset_with_market_names_keeps_its_split(market):
    expected = read_dataset(market, DatasetConfig("market1501")).subsets
    for subset, images in read_dataset(market, DatasetConfig("folder")).subsets.items():
        assert images.names == expected[subset].names
        assert np.array_equal(images.cameras, expected[subset].cameras)


def test_unsplit_user_dataset_with_market_names_keeps_its_cameras(market):
    dataset = read_dataset(market / "bounding_box_train", DatasetConfig("folder"))
    assert set(dataset.subsets["gallery"].cameras) == {1, 2, 3}


def test_user_dataset_with_three_identities_is_rejected(tmp_path):
    source = layouts.write_identity_directories(tmp_path / "images", names="abc")
    assert "at least 4 identities" in get_prepare_error("folder", source, tmp_path)


def test_user_dataset_without_labels_is_rejected(tmp_path):
    source = layouts.write_identity_directories(tmp_path / "images", names="a")
    assert "IMG_0.PNG is neither in an identity subdirectory" in get_prepare_error("folder", source, tmp_path)


def test_image_beside_identity_directories_is_rejected(tmp_path):
    source = layouts.write_identity_directories(tmp_path / "images", names="abc")
    layouts.write_noise_image(source / "stray.png")
    assert "stray.png is not in an identity subdirectory" in get_prepare_error("folder", source, tmp_path)
