"""The output of ``mscan evaluate``, for one file and for a comparison."""

import csv
import json
import statistics
import subprocess
import sys

import h5py
import numpy as np
import pytest

from tests.evaluation.support import create_two_views
from tests.support import evaluate_features, run_cli, run_cli_expecting_error, write_features_file

RANK_KEYS = ["rank1", "rank5", "rank10", "rank20", "rank30"]
SCORE_KEYS = [*RANK_KEYS, "mAP", "mAP_non_interpolated"]
SPLITS = np.arange(1, 31).reshape(3, 10)


def write_two_files(directory, protocol="market1501", splits=None):
    """Write features of the same images. The second file's are less noisy."""
    return [
        write_features_file(directory / name, protocol, splits, **create_two_views(noise=noise))
        for name, noise in (("a.h5", 1.0), ("b.h5", 0.5))
    ]


def compare_files(*paths):
    return json.loads(run_cli("evaluate", *paths, "--json"))


def parse_markdown_table(text):
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return header, rows


def test_one_split_adds_only_intervals_to_the_json(tmp_path):
    actual = evaluate_features(write_two_files(tmp_path)[0])
    assert list(actual) == ["single_query"]
    summary = actual["single_query"]
    assert list(summary) == [*SCORE_KEYS, "queries", "unmatched", "cmc", "intervals"]
    for key in SCORE_KEYS:
        low, high = summary["intervals"][key]
        assert low < summary[key] < high or summary[key] == high == 100


def test_one_split_of_cuhk03_has_intervals(tmp_path):
    actual = evaluate_features(write_two_files(tmp_path, "cuhk03", SPLITS[:1])[0])
    for summary in actual.values():
        assert "splits" not in summary
        low, high = summary["intervals"]["rank1"]
        assert low < summary["rank1"] < high


def test_several_splits_have_their_values_and_standard_deviation(tmp_path):
    summary = evaluate_features(write_two_files(tmp_path, "cuhk03", SPLITS)[0])["single_query"]
    expected = [
        evaluate_features(write_two_files(tmp_path, "cuhk03", [test_pids])[0])["single_query"]["rank1"]
        for test_pids in SPLITS
    ]
    assert [split["rank1"] for split in summary["splits"]] == expected
    assert summary["standard_deviations"]["rank1"] == pytest.approx(statistics.stdev(expected))
    assert "intervals" not in summary


def test_seed_changes_the_intervals_but_not_the_scores(tmp_path):
    path = write_two_files(tmp_path)[0]
    first, second = (evaluate_features(path, "--seed", seed)["single_query"] for seed in (1, 2))
    assert first.pop("intervals") != second.pop("intervals")
    assert first == second


def test_table_of_one_file_has_the_interval_below_the_scores(tmp_path):
    path = write_two_files(tmp_path)[0]
    summary = evaluate_features(path)["single_query"]
    header, rows = parse_markdown_table(run_cli("evaluate", path))
    assert header == ["", "rank-1", "rank-5", "rank-10", "rank-20", "rank-30", "mAP", "non-interpolated mAP"]
    assert [row[0] for row in rows] == ["single query", "95% low", "95% high"]
    assert [row[6] for row in rows] == [f"{value:.2f}" for value in (summary["mAP"], *summary["intervals"]["mAP"])]


@pytest.mark.parametrize(("options", "split_labels"), [([], []), (["--per-split"], ["split 1", "split 2", "split 3"])])
def test_table_lists_the_splits_on_request(tmp_path, options, split_labels):
    _, rows = parse_markdown_table(run_cli("evaluate", write_two_files(tmp_path, "viper", SPLITS)[0], *options))
    statistic_labels = ["SD of 3 splits", *split_labels]
    assert [row[0] for row in rows] == ["single query", *statistic_labels, "views swapped", *statistic_labels]


@pytest.mark.parametrize(("protocol", "splits"), [("market1501", None), ("cuhk03", SPLITS[:1]), ("viper", SPLITS)])
def test_comparison_adds_paired_differences_from_the_first_file(tmp_path, protocol, splits):
    paths = write_two_files(tmp_path, protocol, splits)
    first, second = (evaluate_features(path) for path in paths)
    actual = compare_files(*paths, paths[0])
    assert actual[0] == {"file": str(paths[0]), **first}
    summary = actual[1]["single_query"]
    difference = summary.pop("differences")["rank1"]
    low, high = summary.pop("difference_intervals")["rank1"]
    assert summary == second["single_query"]
    assert difference == summary["rank1"] - first["single_query"]["rank1"]
    assert 0 < low < difference < high
    assert actual[2]["single_query"]["difference_intervals"]["rank1"] == [0, 0]


def test_comparison_is_one_table(tmp_path):
    first_path, second_path = write_two_files(tmp_path)
    _, rows = parse_markdown_table(run_cli("evaluate", first_path, second_path))
    assert [row[:3] for row in rows] == [
        ["single query", str(first_path), "score"],
        ["", "", "95% low"],
        ["", "", "95% high"],
        ["", str(second_path), "score"],
        *(["", "", name] for name in ("95% low", "95% high", "difference", "paired 95% low", "paired 95% high")),
    ]
    assert rows[6][3] == f"{float(rows[3][3]) - float(rows[0][3]):+.2f}"


def test_query_mode_that_the_first_file_lacks_has_no_differences(tmp_path):
    groups = create_two_views()
    first_path = write_features_file(tmp_path / "a.h5", "market1501", **groups)
    second_path = write_features_file(tmp_path / "b.h5", "market1501", multi_query=groups["query"], **groups)
    actual = compare_files(first_path, second_path)[1]
    assert "differences" in actual["single_query"]
    assert "differences" not in actual["multi_query"]


def test_comparison_accepts_another_row_order_enclosing_directory_and_gallery(tmp_path):
    first_path, second_path = write_two_files(tmp_path)
    with h5py.File(second_path, "a") as file:
        for name in ("features", "pids", "cameras", "names"):
            file[f"query/{name}"][...] = file[f"query/{name}"][()][::-1]
            file[f"gallery/{name}"] = file.pop(f"gallery/{name}")[1:]
        file["query/names"] = np.char.add(b"Market/", file.pop("query/names")[()])
    assert compare_files(first_path, second_path)[1]["single_query"]["differences"]["mAP"] > 0


@pytest.mark.parametrize(
    ("protocol", "name", "value", "cause"),
    [
        ("market1501", "query/pids", 2, "1 of its query rows differ, such as (pid 2, camera 1, name 'query0')"),
        ("market1501", "query/cameras", 3, "1 of its query rows differ"),
        ("market1501", "query/names", b"other", "name 'other'"),
        ("viper", "gallery/names", b"other", "1 of its gallery rows differ"),
        ("viper", "splits", SPLITS[1], "the test identities of their splits differ"),
    ],
)
def test_comparison_rejects_other_queries(tmp_path, protocol, name, value, cause):
    first_path, second_path = write_two_files(tmp_path, protocol, SPLITS)
    with h5py.File(second_path, "a") as file:
        file[name][0] = value
    message = run_cli_expecting_error("evaluate", first_path, second_path)
    assert f"cannot compare {second_path} with {first_path}" in message
    assert cause in message


@pytest.mark.parametrize(
    ("protocol", "identity_count", "cause"),
    [("folder", 30, "protocol is 'folder', not 'market1501'"), ("market1501", 29, "58 query rows, not 60")],
)
def test_comparison_rejects_another_dataset(tmp_path, protocol, identity_count, cause):
    other_path = write_features_file(tmp_path / "other.h5", protocol, **create_two_views(identity_count))
    assert cause in run_cli_expecting_error("evaluate", write_two_files(tmp_path)[0], other_path)


def test_csv_labels_every_row(tmp_path):
    path = write_two_files(tmp_path)[0]
    rows = list(csv.DictReader(run_cli("evaluate", path, "--format", "csv").splitlines()))
    assert [(row["query"], row["file"], row["statistic"]) for row in rows] == [
        ("single query", str(path), statistic) for statistic in ("score", "95% low", "95% high")
    ]
    assert float(rows[0]["mAP"]) == pytest.approx(evaluate_features(path)["single_query"]["mAP"], abs=0.005)


def test_latex_is_a_booktabs_table(tmp_path):
    latex = run_cli("evaluate", write_two_files(tmp_path)[0], "--format", "latex")
    assert latex.startswith("\\begin{tabular}{lrrrrrrr}\n\\toprule")
    assert r"95\% low" in latex


def test_evaluate_imports_no_slow_library(tmp_path):
    code = "import sys; from mscan.tools import cli; cli.main(sys.argv[1:]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, "evaluate", write_two_files(tmp_path)[0]], text=True)
    assert not set(output.split()) & {"scipy", "matplotlib", "cv2", "PIL", "google.protobuf", "torch"}
