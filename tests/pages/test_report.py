"""The page that ``mscan report`` writes."""

import shutil

import h5py
import numpy as np
import pytest

from tests.pages.support import HOSTILE_NAME, Page
from tests.support import run_cli, run_cli_expecting_error, write_features_file


def render_page(directory, *arguments):
    run_cli("report", *arguments, "--out", directory / "page.html")
    return Page(directory / "page.html")


@pytest.fixture(scope="module")
def hostile_features(create_once, get_run, market):
    """The part net's features of a dataset whose image names all contain HTML."""

    def create(directory):
        shutil.copytree(market, directory / "source" / HOSTILE_NAME)
        run_cli("extract", get_run("part"), directory / "source", "--out", directory / "f.h5")

    return create_once("hostile", create) / "f.h5"


@pytest.fixture(scope="module")
def page(create_once, hostile_features):
    return Page(create_once("report.html", lambda path: run_cli("report", hostile_features, "--out", path)))


@pytest.fixture
def moved_features(hostile_features, tmp_path):
    path = shutil.copy(hostile_features, tmp_path / "f.h5")
    with h5py.File(path, "a") as file:
        file.attrs["source"] = str(tmp_path / "deleted")
    return path


@pytest.fixture
def foreign_features(tmp_path):
    query, gallery = ((np.eye(3), [1, 2, 3], [camera] * 3) for camera in (1, 2))
    return write_features_file(tmp_path / HOSTILE_NAME, "viper", query=query, gallery=gallery)


def test_page_is_self_contained_despite_hostile_names(page):
    page.assert_self_contained()
    assert all(element["title"].startswith(HOSTILE_NAME) for element in page.find_elements("class", "pair"))


def test_page_has_the_notes_of_the_file(page):
    assert "synthetic" in page.text


@pytest.mark.parametrize("title", ["Training loss", "CMC, single query, %", "CMC, multiple query, %"])
def test_page_has_chart(page, title):
    assert title in page.parse_chart(title).itertext()


def test_page_has_intervals_and_paper_points(page):
    assert "95% low" in page.text
    assert page.parse_chart("CMC, single query, %").find(".//*[@id='paper']") is not None


def test_page_has_six_samples_of_parts(page):
    assert len(page.find_elements("class", "pair")) == 6
    assert "learned" in page.text


def test_page_has_ranked_lists_of_good_and_bad_queries(page):
    assert len(page.find_elements("class", "query")) == 6
    assert page.find_elements("class", "match")
    assert "Bad queries" in page.text


def test_deleted_images_are_marked(moved_features, tmp_path):
    assert "image not found" in render_page(tmp_path, moved_features).text


def test_source_option_finds_moved_images(moved_features, hostile_features, tmp_path):
    page = render_page(tmp_path, moved_features, "--source", hostile_features.with_name("source"))
    assert "image not found" not in page.text


def test_images_option_selects_the_parts(hostile_features, market, tmp_path):
    name = f"query/{min((market / 'query').iterdir()).name}"
    page = render_page(tmp_path, hostile_features, "--images", name)
    assert [element["title"] for element in page.find_elements("class", "pair")] == [f"{HOSTILE_NAME}/{name}"]


def test_run_alone_gives_its_training_curves(get_run, tmp_path):
    assert "body" in render_page(tmp_path, get_run("body")).parse_chart("Training loss").itertext()


def test_features_of_another_program_are_scored(foreign_features, tmp_path):
    page = render_page(tmp_path, foreign_features)
    page.assert_self_contained()
    assert "100.00" in page.text
    assert HOSTILE_NAME in page.text


def test_existing_output_is_kept(foreign_features, tmp_path):
    (tmp_path / "page.html").write_text("old")
    assert "--overwrite" in run_cli_expecting_error("report", foreign_features, "--out", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text() == "old"


def test_directory_that_is_no_run_is_rejected(tmp_path):
    assert "has no settings.json" in run_cli_expecting_error("report", tmp_path, "--out", tmp_path / "page.html")
