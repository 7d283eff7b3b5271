"""``mscan search``, on directories and on features files."""

import json
import shutil

import h5py
import numpy as np
import pytest

from mscan.tools.runs import models
from mscan.tools.search import DEFAULT_DIRECTORY_MODEL
from tests.pages.support import HOSTILE_NAME, Page
from tests.support import read_hdf5_dataset, run_cli, run_cli_expecting_error, write_features_file


@pytest.fixture
def query_path(market):
    return min((market / "query").iterdir())


@pytest.mark.parametrize("gallery_type", ["directory", "features file"])
def test_matches_equal_a_full_sort(get_run, get_features, market, query_path, gallery_type):
    features_path = get_features("body")
    query, gallery = (
        read_hdf5_dataset(features_path, f"{name}/features").astype(float) for name in ("query", "gallery")
    )
    gallery /= np.linalg.norm(gallery, axis=1)[:, None]
    distances = np.linalg.norm(query[0] / np.linalg.norm(query[0]) - gallery, axis=1)
    order = np.argsort(distances)[:5]
    expected_paths = [str(market / name.decode()) for name in read_hdf5_dataset(features_path, "gallery/names")[order]]

    directory_arguments = [market / "bounding_box_test", "--model", get_run("body")]
    gallery_arguments = directory_arguments if gallery_type == "directory" else [features_path]
    (actual,) = json.loads(run_cli("search", query_path, *gallery_arguments, "--json", "--top", 5))
    assert actual["query"] == str(query_path)
    assert [match["rank"] for match in actual["matches"]] == [1, 2, 3, 4, 5]
    assert [match["image"] for match in actual["matches"]] == expected_paths
    assert [match["distance"] for match in actual["matches"]] == pytest.approx(distances[order])


def test_directory_of_queries_gives_each_its_own_matches(get_features, market):
    gallery_directory = market / "bounding_box_test"
    actual = json.loads(run_cli("search", gallery_directory, get_features("body"), "--json", "--top", 100))
    image_count = len(list(gallery_directory.glob("*.jpg")))
    assert len(actual) == image_count
    for entry in actual:
        assert len(entry["matches"]) == image_count
        assert entry["matches"][0]["image"] == entry["query"]


def test_directory_is_searched_with_the_default_model_and_names_stay_text(get_run, market, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "SHIPPED_DIRECTORY", tmp_path / "models")
    monkeypatch.setattr("mscan.tools.search.gallery.DEFAULT_DIRECTORY_MODEL", "directory-default")
    shutil.copytree(get_run("body"), tmp_path / "models/directory-default")
    gallery_directory = shutil.copytree(market / "query", tmp_path / "gallery")
    query_path = shutil.copy(next(gallery_directory.iterdir()), gallery_directory / HOSTILE_NAME)
    shutil.copy(query_path, gallery_directory / "\x1b[2J.jpg")
    table = run_cli("search", query_path, gallery_directory, "--top", 3, "--html", tmp_path / "page.html")
    assert table.count("0.0000") == 3
    assert "\x1b" not in table
    page = Page(tmp_path / "page.html")
    page.assert_self_contained()
    assert HOSTILE_NAME in page.text
    assert "directory-default" in page.text
    assert len(page.find_elements("tag", "img")) == 4


def test_default_model_for_directories_is_shipped():
    assert DEFAULT_DIRECTORY_MODEL in models.list_shipped_models()


def test_features_of_other_weights_are_rejected(get_features, query_path):
    message = run_cli_expecting_error("search", query_path, get_features("body"), "--model", "market1501-body")
    assert "other weights" in message


def test_features_of_a_deleted_model_are_rejected(get_features, query_path, tmp_path):
    features_path = shutil.copy(get_features("body"), tmp_path / "f.h5")
    with h5py.File(features_path, "a") as file:
        file.attrs["model"] = str(tmp_path / "deleted")
    assert "pass the model's path with --model" in run_cli_expecting_error("search", query_path, features_path)


def test_features_of_another_length_are_rejected(get_run, query_path, tmp_path):
    features_path = write_features_file(tmp_path / "f.h5", "images", gallery=(np.eye(3), [1] * 3, [1] * 3))
    message = run_cli_expecting_error("search", query_path, features_path, "--model", get_run("body"))
    assert "features of length 3" in message


def test_image_as_gallery_is_rejected(query_path):
    assert "the last argument is the gallery" in run_cli_expecting_error("search", query_path, query_path)


def test_page_does_not_replace_a_query(query_path, market, tmp_path):
    copy_path = shutil.copy(query_path, tmp_path / "query.jpg")
    run_cli_expecting_error("search", copy_path, market / "query", "--html", copy_path, "--overwrite")
    assert copy_path.read_bytes() == query_path.read_bytes()
