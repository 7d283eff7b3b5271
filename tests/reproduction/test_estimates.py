import re

import pytest

from mscan.prototxt.recipe import Recipe
from mscan.tools.engines.choice import Engine
from mscan.tools.reproduction import estimates
from tests.support import REPOSITORY_ROOT

# The benchmark's times vary by about a fifth between runs.
RELATIVE_TOLERANCE = 0.25


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(estimates, "get_cpu_count", lambda: 2)


def read_documented_value(row_label, column_name):
    """Return a number from the first table of docs/speed.md that has that row and that column."""
    for table in re.findall(r"(?m)(?:^\|.*\n)+", (REPOSITORY_ROOT / "docs/speed.md").read_text()):
        header, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for row in rows:
            if row[0] == row_label and column_name in header:
                return float(row[header.index(column_name)].replace(",", ""))
    pytest.fail(f"docs/speed.md has no table with row {row_label!r} and column {column_name!r}")


@pytest.mark.parametrize("model", estimates.REFERENCE_MODELS)
@pytest.mark.parametrize(("engine_name", "precision"), estimates.TRAINING_MILLISECONDS_PER_ITERATION)
class TestCpuEstimates:
    def test_training_estimate_agrees_with_the_docs(self, model, engine_name, precision):
        column_name = {"caffe": "caffe train", "torch": "torch engine"}[engine_name]
        expected_milliseconds = read_documented_value(f"{model} {precision}", column_name)
        engine = Engine(engine_name, "cpu", precision)
        seconds = estimates.estimate_training_seconds(Recipe(model, iterations=1_000), engine, uses_gpu=False)
        assert seconds == pytest.approx(expected_milliseconds, rel=RELATIVE_TOLERANCE)

    def test_extraction_estimate_agrees_with_the_docs(self, model, engine_name, precision):
        expected_rate = read_documented_value(f"{model}, {engine_name} {precision}", "mscan")
        engine = Engine(engine_name, "cpu", precision)
        seconds = estimates.estimate_extraction_seconds(model, 1_000, engine, uses_gpu=False)
        assert 1_000 / seconds == pytest.approx(expected_rate, rel=RELATIVE_TOLERANCE)


def test_gpu_estimate_of_body_is_the_constant():
    seconds = estimates.estimate_training_seconds(Recipe("body"), Engine("torch", "cuda", "bf16"), uses_gpu=True)
    assert seconds == pytest.approx(50_000 * estimates.GPU_SECONDS_PER_ITERATION)


def test_estimates_grow_with_the_net():
    models = ("mscan-1", "mscan-2", "body", "part", "fusion")
    seconds = [estimates.estimate_training_seconds(Recipe(model), Engine(), uses_gpu=False) for model in models]
    assert seconds == sorted(seconds) and seconds[0] > 0
