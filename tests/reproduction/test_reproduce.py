import csv
import json
import shutil
import statistics

import pytest

from mscan.tools.extraction.job import ExtractJob
from mscan.tools.reproduction.local import run_steps_locally
from mscan.tools.reproduction.steps import Step
from tests import layouts
from tests.reproduction.support import (
    MARKET_TABLE_NUMBERS,
    MINIMAL_RUN_ARGUMENTS,
    build_market_argv,
    list_measured_labels,
    list_paper_labels,
    read_table,
)
from tests.support import evaluate_features, read_hdf5_dataset, run_cli, run_cli_expecting_error


def read_modification_times(output_directory):
    return {path: path.stat().st_mtime_ns for path in output_directory.glob("*/**/*")}


@pytest.mark.parametrize("table_number", MARKET_TABLE_NUMBERS)
def test_market_tables_have_every_row_measured(market_output, table_number):
    assert list_measured_labels(market_output, table_number) == list_paper_labels(table_number)


def test_json_cell_has_the_paper_score_our_score_and_the_difference(market_output):
    expected = evaluate_features(market_output / "features/market1501-fusion.caffe.h5")["multi_query"]["mAP"]
    cell = read_table(market_output, 2)["rows"][2]["cells"][3]
    assert (cell["paper"], cell["ours"], cell["difference"]) == (66.70, expected, expected - 66.70)
    assert cell["interval"][0] <= expected <= cell["interval"][1]


def test_row_states_its_iterations_and_recipe_changes(market_output):
    method = read_table(market_output, 2)["rows"][0]["method"]
    assert method == "1 iterations on caffe fp32 (rate=0.001, batch_size=2), features by caffe fp32"


def test_rows_have_the_cost_of_their_own_net(market_output):
    rows = read_table(market_output, 7)["rows"]
    for key in ("parameters", "flops"):
        values = [row[key] for row in rows]
        assert values == sorted(set(values)) and values[0] > 0


def test_csv_file_has_the_scores_of_the_json_file(market_output):
    with (market_output / "table2.csv").open(newline="") as file:
        actual = [(record["label"], float(record["difference"])) for record in csv.DictReader(file)]
    rows = read_table(market_output, 2)["rows"]
    assert actual == [(row["label"], cell["difference"]) for row in rows for cell in row["cells"]]


def test_latex_file_is_an_escaped_booktabs_table(market_output):
    latex = (market_output / "table9.tex").read_text()
    assert r"\toprule" in latex and r"L\_cls + L\_loc & paper" in latex and "67.22" in latex


def test_repeated_command_prints_the_tables_and_runs_no_job(market, market_output, market_output_copy, capsys):
    modification_times = read_modification_times(market_output_copy)
    stdout = run_cli(*build_market_argv(market, market_output_copy))
    assert "0 of 17 steps to do" in capsys.readouterr().err
    assert read_modification_times(market_output_copy) == modification_times
    assert stdout == "".join(f"{(market_output / f'table{n}.md').read_text()}\n" for n in MARKET_TABLE_NUMBERS)
    assert "synthetic" in stdout and "80.31" in stdout


def test_changed_recipe_is_rejected(market, market_output_copy):
    message = run_cli_expecting_error(*build_market_argv(market, market_output_copy, [9]), "--step", "part=2")
    assert "step=10000" in message and "--step is 2" in message


def test_dataset_with_other_images_is_rejected(market, market_output_copy, tmp_path):
    smaller_market = shutil.copytree(market, tmp_path / "smaller")
    next((smaller_market / "query").iterdir()).unlink()
    assert "other images" in run_cli_expecting_error(*build_market_argv(smaller_market, market_output_copy))


def test_features_of_replaced_weights_are_extracted_again(market, market_output, tmp_path):
    run = tmp_path / "run"
    job = ExtractJob(model=str(run), source=market / "query", output_path=tmp_path / "features.h5", overwrite=True)
    for model in ("mscan-1", "mscan-2"):
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(market_output / f"runs/market1501-{model}", run)
        assert not job.is_done()
        run_steps_locally([Step(job)])
        assert job.is_done()


def test_several_seeds_give_the_mean_and_standard_deviation(market, market_output_copy):
    stdout = run_cli(*build_market_argv(market, market_output_copy, [7]), "--seed", "mscan-1=1", "mscan-1=2")
    features_paths = sorted(market_output_copy.glob("features/market1501-mscan-1*"), reverse=True)
    expected = [evaluate_features(path)["single_query"]["mAP"] for path in features_paths]
    assert expected[0] != expected[1]
    row = read_table(market_output_copy, 7)["rows"][0]
    assert row["seeds"] == [1, 2] and row["cells"][1]["seed_values"] == expected
    assert row["cells"][1]["ours"] == pytest.approx(statistics.mean(expected))
    assert row["cells"][1]["seed_std"] == pytest.approx(abs(expected[0] - expected[1]) / 2**0.5)
    assert "SD over seeds" in stdout and "mean of 2 seeds" in stdout


def test_mars_and_viper_tables_run_end_to_end(ship_models, viper, tmp_path):
    ship_models("body", "part", "fusion")
    output = tmp_path / "output"
    options = [
        "--mars",
        layouts.write_mars(tmp_path / "mars"),
        "--viper",
        viper,
        "--splits",
        1,
        "--extract-with",
        "torch",
    ]
    run_cli("reproduce", "--table", 5, 6, 10, 11, "--out", output, *options, *MINIMAL_RUN_ARGUMENTS)
    for table_number in (5, 6, 11):
        assert list_measured_labels(output, table_number) == list_paper_labels(table_number)
    assert list_measured_labels(output, 10) == ["Fusion from MARS", "Fusion from Market-1501"]
    cross_dataset_path = output / "features/shipped-market1501-fusion-on-viper.torch.h5"
    assert read_hdf5_dataset(cross_dataset_path, "splits").shape == (100, 4)
    tested_pids = read_hdf5_dataset(output / "features/viper-body-split01.torch.h5", "gallery/pids").tolist()
    manifest = json.loads((output / "stores/viper/manifest.json").read_text())
    assert tested_pids == manifest["splits"][0]["test_identities"]


def test_cuhk03_new_protocol_table_has_map_and_no_paper_scores(caffe, tmp_path):
    layouts.write_cuhk03(tmp_path / "cuhk03")
    output = tmp_path / "output"
    options = ["--cuhk03-np", tmp_path / "cuhk03", "--out", output, "--extract-with", "torch"]
    stdout = run_cli("reproduce", "--table", 4, *options, *MINIMAL_RUN_ARGUMENTS)
    assert stdout.startswith("Not in the paper: CUHK03 labeled, 767/700 protocol") and "| paper" not in stdout
    expected = evaluate_features(output / "features/cuhk03-np-labeled-fusion.torch.h5")["single_query"]["mAP"]
    cell = read_table(output, "4-np")["rows"][2]["cells"][3]
    assert (cell["score"], cell["paper"], cell["ours"], cell["difference"]) == ("mAP", None, expected, None)
    assert not (output / "table4.json").exists()
