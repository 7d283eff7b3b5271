import json
import shutil

import pytest

from mscan.tools.reproduction.row_selection import select_rows
from mscan.tools.reproduction.ship import ship_features
from tests.reproduction.support import list_measured_labels, list_paper_labels
from tests.support import run_cli, run_cli_expecting_error

TORCH_OPTIONS = ["--engine", "torch"]


def shift_published_score(model_directory, keys, offset):
    path = model_directory / "scores.json"
    content = json.loads(path.read_text())
    percentages = content
    for key in keys[:-1]:
        percentages = percentages[key]
    percentages[keys[-1]] += offset
    path.write_text(json.dumps(content))


def test_published_scores_of_table_2_are_verified(ship_models, market):
    ship_models("body", "part", "fusion")
    stdout = run_cli("verify", market, *TORCH_OPTIONS)
    assert stdout.startswith("Table 2") and "Verified: body, part, fusion within 0.1" in stdout
    claims = [line.split("|")[1].strip() for line in stdout.partition("The paper's claims")[2].splitlines()[4:7]]
    assert claims == ["part over body", "fusion over body", "fusion over part"]


def test_ablation_tables_extract_each_model_once(ship_models, market, tmp_path, capsys):
    ship_models("body", "part", "mscan-1", "mscan-2", "mscan-4", "part-rigid", "part-noloc")
    output = tmp_path / "output"
    stdout = run_cli("verify", market, "--table", 7, 8, 9, "--out", output, *TORCH_OPTIONS)
    assert capsys.readouterr().err.count("Wrote ") == 7
    for table_number in (7, 8, 9):
        assert list_measured_labels(output, table_number) == list_paper_labels(table_number)
    claim_tables = [row["table"] for row in json.loads((output / "claims.json").read_text())["rows"]]
    assert claim_tables == [7, 7, 7, 8, 9, 2]
    assert stdout.endswith((output / "claims.md").read_text())
    assert (output / "claims.csv").is_file() and (output / "claims.tex").is_file()


def test_score_beyond_the_tolerance_fails(ship_models, market):
    [directory] = ship_models("body")
    shift_published_score(directory, ["multi_query", "mAP"], 0.2)
    assert "body multi_query mAP is" in run_cli_expecting_error("verify", market, "--model", "body")


def test_dataset_without_multiple_query_fails(ship_models, market, tmp_path):
    ship_models("mscan-1")
    source = shutil.copytree(market, tmp_path / "market", ignore=shutil.ignore_patterns("gt_bbox"))
    message = run_cli_expecting_error("verify", source, "--model", "mscan-1", *TORCH_OPTIONS)
    assert "multi_query rank1 is missing here" in message


def test_missing_model_fails_before_any_extraction(ship_models, market, capsys):
    ship_models("body", "part")
    assert "market1501-fusion is missing" in run_cli_expecting_error("verify", market)
    assert "extract" not in capsys.readouterr().err


def test_replaced_weights_are_rejected(ship_models, market):
    part_directory, other_directory = ship_models("part", "part-noloc")
    shutil.copyfile(other_directory / "model.caffemodel", part_directory / "model.caffemodel")
    assert "model_sha256" in run_cli_expecting_error("verify", market, "--model", "part")


def test_model_outside_the_paper_has_its_own_table(shipped_directory, market_output, market):
    ship_features(market_output / "features/market1501-mscan-1.caffe.h5", "market1501-plus")
    stdout = run_cli("verify", market, "--model", "plus", *TORCH_OPTIONS)
    assert stdout.startswith("Not in the paper") and "Verified: plus" in stdout
    assert "Table" not in stdout and "claims" not in stdout


def test_viper_row_is_checked_against_its_published_score(ship_models, viper, tmp_path):
    [directory] = ship_models("fusion")
    argv = ["verify", "--viper", viper, "--out", tmp_path / "output"]
    assert "has no scores on viper" in run_cli_expecting_error(*argv)
    run_cli("extract", "market1501-fusion", viper, "--out", tmp_path / "viper.h5")
    assert ship_features(tmp_path / "viper.h5") == directory
    stdout = run_cli(*argv)
    assert "Verified: fusion on viper" in stdout and "SD over splits" in stdout
    assert list_measured_labels(tmp_path / "output", 10) == ["Fusion from Market-1501"]
    shift_published_score(directory, ["viper", "single_query", "rank1"], -0.2)
    assert "fusion on viper single_query rank1 is" in run_cli_expecting_error(*argv)


@pytest.mark.parametrize(
    ("table_numbers", "model_names", "dataset_names", "expected"),
    [
        ([], [], ["market1501"], {2: ["body", "part", "fusion"]}),
        ([], ["mscan-1", "body"], ["market1501"], {2: ["body"], 7: ["mscan-1", "body"]}),
        ([8, 9], ["part"], ["market1501"], {8: ["part"], 9: ["part"]}),
        ([8], ["plus"], ["market1501"], {8: ["part-rigid", "part"], None: ["plus"]}),
        ([], ["body"], ["market1501", "viper"], {2: ["body"], 10: ["fusion"]}),
        ([10], [], ["market1501", "viper"], {10: ["fusion"]}),
    ],
)
def test_options_select_rows(table_numbers, model_names, dataset_names, expected):
    rows_by_table = select_rows(table_numbers, model_names, dataset_names)
    assert {table.number: [row.model for row in rows] for table, rows in rows_by_table.items()} == expected


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ([], "MARKET_DIR is required"),
        (["--viper", "viper", "--table", 7], "MARKET_DIR is required"),
        (["market", "--table", 10], "pass --viper PATH"),
        (["market", "--model", "resnet"], "--model resnet: expected one of body"),
        (["market", "--table", 7, "--model", "part"], "--table 7 has none of --model part"),
        (["market", "--table", 7, "--model", "body", "part"], "--model part is in none of --table 7"),
    ],
)
def test_inconsistent_options_are_rejected(argv, expected):
    assert expected in run_cli_expecting_error("verify", *argv)
