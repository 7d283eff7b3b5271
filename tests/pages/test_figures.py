"""CMC curves and learned parts as figures."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from mscan.tools.evaluation.features_file import FeaturesAttributes, create_features_file
from mscan.tools.pages.charts import Series, draw_line_chart, encode_figure
from mscan.tools.pages.cmc import draw_cmc_figure, label_paths
from mscan.tools.pages.parts import draw_parts_figure
from tests.evaluation.support import create_two_views
from tests.pages.support import HOSTILE_NAME
from tests.support import evaluate_features, run_cli, run_cli_expecting_error

# Each row is (s_x, t_x, s_y, t_y). The middle part is mirrored.
THETAS = np.array([[0.5, 0, 0.25, 0.5], [-1, 0, 0.5, 0], [0.5, 0.5, 0.5, -0.75]])


def write_part_features(directory, architecture="part", thetas=THETAS):
    """Write 4 grey images in each of three groups, and a features file of them."""
    groups = create_two_views(identity_count=4, images_per_view=1)
    groups["multi_query"] = groups["query"]
    attributes = FeaturesAttributes(protocol="market1501", source=str(directory / "images"), architecture=architecture)
    with create_features_file(directory / "f.h5", attributes) as writer:
        for group, (features, pids, cameras) in groups.items():
            (directory / "images" / group).mkdir(parents=True)
            names = [f"{group}/{pid}.png" for pid in pids]
            for pid, name in zip(pids.tolist(), names, strict=True):
                Image.new("L", (8, 16), pid).save(directory / "images" / name)
            writer.add_group(group, pids, cameras, names, [(features, np.tile(thetas, (4, 1, 1)))])
    return directory / "f.h5"


def list_paper_points(figure):
    return [line.get_xydata().tolist() for axes in figure.axes for line in axes.lines if line.get_gid() == "paper"]


def test_cmc_figure_plots_the_scores_of_each_query_mode(tmp_path):
    path = write_part_features(tmp_path)
    actual = [axes.lines[0].get_xydata().tolist() for axes in draw_cmc_figure([path]).axes]
    expected = [summary["cmc"][:30] for summary in evaluate_features(path).values()]
    assert actual == [[[rank, value] for rank, value in enumerate(cmc, 1)] for cmc in expected]


def test_cmc_figure_marks_table_2_for_the_architecture(tmp_path):
    assert list_paper_points(draw_cmc_figure([write_part_features(tmp_path)])) == [[[1, 76.25]], [[1, 84.12]]]


def test_cmc_figure_has_no_paper_points_for_a_model_outside_the_paper(tmp_path):
    assert list_paper_points(draw_cmc_figure([write_part_features(tmp_path, "plus")])) == []


def test_labels_are_the_shortest_that_distinguish_the_paths():
    assert label_paths([Path("/home/a/x.h5"), Path("y.h5")]) == ["x.h5", "y.h5"]
    assert label_paths([Path("/home/a/x.h5"), Path("/home/b/x.h5")]) == ["a/x.h5", "b/x.h5"]


@pytest.mark.parametrize("label", [HOSTILE_NAME, r"$\undefined$", "_run", "行人"])
def test_chart_label_stays_text(label):
    svg = encode_figure(draw_line_chart("Loss", "iteration", [Series(label, {0: 1, 1: np.nan})]), "svg")
    assert label in ElementTree.fromstring(svg).itertext()


@pytest.mark.parametrize("image_format", ["svg", "pdf", "png"])
def test_equal_charts_have_equal_bytes(monkeypatch, image_format):
    contents = set()
    for timestamp in ("0", "1000000"):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", timestamp)  # matplotlib's clock
        contents.add(encode_figure(draw_line_chart("Loss", "iteration", [Series("run", {0: 2, 1: 1})]), image_format))
    assert len(contents) == 1


def test_parts_figure_crops_the_boxes_of_theta(tmp_path):
    (panel,) = draw_parts_figure(write_part_features(tmp_path), None, ["query/2.png"]).subfigs
    crops = [(*axes.get_xlim(), *reversed(axes.get_ylim())) for axes in panel.axes]  # left, right, top, bottom
    np.testing.assert_allclose(crops[1:4], [(0, 64, 64, 160), (0, 64, 32, 128), (0, 64, 0, 96)])
    assert crops[4:] == [(16, 48, 100, 140), (64, 0, 40, 120), (32, 64, -20, 60)]


def test_parts_figure_shows_the_requested_images_in_order(tmp_path):
    names = [str(tmp_path / "images/gallery/3.png"), "./query/1.png"]
    figure = draw_parts_figure(write_part_features(tmp_path), None, names)
    assert [panel.axes[0].images[0].get_array().max() for panel in figure.subfigs] == [3, 1]


@pytest.mark.parametrize("figure_name", ["cmc", "parts"])
@pytest.mark.parametrize(("suffix", "signature"), [(".pdf", b"%PDF"), (".PNG", b"\x89PNG")])
def test_suffix_selects_the_format(tmp_path, figure_name, suffix, signature):
    output_path = tmp_path / f"figure{suffix}"
    run_cli("report", write_part_features(tmp_path), "--figure", figure_name, "--out", output_path)
    assert output_path.read_bytes().startswith(signature)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "r.pdf"], "would contain HTML"),
        (["--figure", "cmc", "--out", "r.html"], "must end in one of .pdf, .png, .svg"),
        (["--figure", "cmc", "--images", "1.png"], "--figure cmc shows none"),
        (["f.h5", "--figure", "parts"], "takes one features file"),
        (["--figure", "parts", "--images", "9.png"], "has no image '9.png'"),
        (["--figure", "parts", "--images", "1.png"], "matches 3 images"),
        (["--figure", "parts", "--source", "deleted"], "--source deleted does not exist"),
    ],
)
def test_invalid_options_are_rejected_and_nothing_is_written(tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in run_cli_expecting_error("report", write_part_features(tmp_path), *options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["f.h5", "images"]


def test_parts_figure_of_deleted_images_is_rejected(tmp_path):
    path = write_part_features(tmp_path)
    shutil.rmtree(tmp_path / "images")
    assert "--source" in run_cli_expecting_error("report", path, "--figure", "parts", "--out", tmp_path / "parts.pdf")


def test_parts_figure_of_a_model_without_parts_is_rejected(tmp_path):
    path = write_part_features(tmp_path, "body", np.empty((0, 4)))
    message = run_cli_expecting_error("report", path, "--figure", "parts", "--out", tmp_path / "parts.pdf")
    assert "extract with a part or fusion model" in message
