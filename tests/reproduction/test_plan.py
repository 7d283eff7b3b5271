"""Planning, mostly observed through ``reproduce --dry-run``."""

import re

import pytest

from mscan.tools.engines.choice import Engine
from mscan.tools.evaluation.paper import load_paper_tables
from mscan.tools.reproduction.output_directory import OutputDirectory
from mscan.tools.reproduction.overrides import RecipeOverrides
from mscan.tools.reproduction.plan import Plan, PlanConfig
from mscan.tools.reproduction.table_specs import TableSpec
from mscan.tools.training.job import TrainJob
from tests import layouts
from tests.support import run_cli, run_cli_expecting_error

ALL_THREE = ["market1501-body", "market1501-part", "market1501-fusion"]


@pytest.fixture
def run_dry(capsys, tmp_path):
    """A function that runs ``reproduce --dry-run`` into ``tmp_path / "output"`` and returns its stderr."""

    def run_and_read_stderr(*argv):
        capsys.readouterr()
        assert run_cli("reproduce", "--dry-run", "--out", tmp_path / "output", *argv) == ""
        return capsys.readouterr().err

    return run_and_read_stderr


def list_pending_trainings(stderr):
    return re.findall(r"  train (\S+): about", stderr)


def plan_trainings(table_number, sources, overrides, output_path):
    """Return the training jobs of a table, by the name of their run directory."""
    config = PlanConfig(
        output_directory=OutputDirectory(output_path),
        sources=sources,
        training_engine=Engine(),
        extraction_engine=Engine(),
        overrides=overrides,
    )
    plan = Plan(config)
    table = TableSpec.from_paper(load_paper_tables()[table_number])
    for row in table.rows:
        plan.add_row(table, row)
    return {step.job.output_path.name: step.job for step in plan.steps if isinstance(step.job, TrainJob)}


def test_tables_share_the_steps_of_a_model(run_dry, market):
    assert "17 of 17 steps to do. Expect roughly" in run_dry("--table", 2, 7, 8, 9, "--market1501", market)


def test_cuhk03_tables_plan_120_trainings_and_write_nothing(run_dry, tmp_path):
    layouts.write_cuhk03(tmp_path / "cuhk03", identity_counts=(20, 2, 1), split_count=20)
    stderr = run_dry("--table", 3, 4, "--cuhk03", tmp_path / "cuhk03")
    assert stderr.count("  train cuhk03-") == 120 and not (tmp_path / "output").exists()


def test_table_without_its_dataset_is_rejected(tmp_path):
    assert "--mars PATH" in run_cli_expecting_error("reproduce", "--table", 5, "--out", tmp_path)


def test_table_without_any_model_is_rejected(shipped_directory, viper, tmp_path):
    message = run_cli_expecting_error("reproduce", "--table", 11, "--viper", viper, "--out", tmp_path)
    assert "--market1501 PATH" in message


def test_several_values_for_one_option_are_rejected(market):
    message = run_cli_expecting_error("reproduce", "--table", 2, "--market1501", market, "--dry-run", "--step", 1, 2)
    assert "--step has several values for all models" in message


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ALL_THREE),
        (["--use-shipped"], []),
        (["--use-shipped", "--iterations", 50_000], []),
        (["--use-shipped", "--iterations", "fusion=10"], ["market1501-fusion"]),
        (["--retrain", "part"], ["market1501-part", "market1501-fusion"]),
        (["--use-shipped", "--seed", 1, 2], [f"{name}-seed2" for name in ALL_THREE]),
    ],
)
def test_shipped_models_replace_only_the_trainings_that_were_not_requested(run_dry, market, options, expected):
    assert list_pending_trainings(run_dry("--table", 2, "--market1501", market, *options)) == expected


def test_model_that_is_not_shipped_is_trained(run_dry, ship_models, market):
    ship_models("part")
    stderr = run_dry("--table", 8, "--market1501", market, "--use-shipped")
    assert list_pending_trainings(stderr) == ["market1501-part-rigid"]


def test_single_seed_has_no_directory_suffix(run_dry, market):
    assert list_pending_trainings(run_dry("--table", 2, "--market1501", market, "--seed", 7)) == ALL_THREE


def test_finished_seed_is_reused_in_any_order(run_dry, market, market_output_copy):
    stderr = run_dry("--table", 9, "--market1501", market, "--seed", 2, 1, 2)
    assert list_pending_trainings(stderr) == ["market1501-part-noloc-seed2", "market1501-part-seed2"]


def test_shipped_model_is_extracted_once_for_all_seeds(run_dry, viper):
    assert "1 of 1 steps to do" in run_dry("--table", 10, "--viper", viper, "--seed", 1, 2, 3)


def test_fusion_starts_from_the_runs_with_its_seed_or_else_their_first(market, tmp_path):
    overrides = RecipeOverrides(seeds_by_scope={"": [1, 2], "part": [5]})
    job = plan_trainings(2, {"market1501": market}, overrides, tmp_path)["market1501-fusion-seed2"]
    assert job.overrides == {"seed": 2}
    assert job.weights == (str(tmp_path / "runs/market1501-body-seed2"), str(tmp_path / "runs/market1501-part"))


def test_fine_tuning_inherits_only_the_batch_size_and_a_shorter_run(viper, tmp_path):
    overrides = RecipeOverrides({"": {"iterations": 20, "rate": 0.5, "batch_size": 8}, "viper": {"step": 10}})
    job = plan_trainings(11, {"viper": viper}, overrides, tmp_path)["viper-body-split03"]
    assert job.overrides == {"iterations": 20, "rate": 0.001, "step": 10, "batch_size": 8, "seed": 1}
    assert job.weights == ("market1501-body",) and job.split == 3


def test_path_in_the_working_directory_does_not_replace_a_shipped_model(viper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "market1501-body").mkdir()
    job = plan_trainings(11, {"viper": viper}, RecipeOverrides(), tmp_path)["viper-body-split01"]
    assert job.weights[0].endswith("models/market1501-body")
