"""Helpers shared by the tests of reproduce, verify and ship."""

import json

from mscan.tools.evaluation.paper import load_paper_tables

MINIMAL_RUN_ARGUMENTS = ["--iterations", 1, "--batch-size", 2, "--rate", 0.001]
MARKET_TABLE_NUMBERS = (2, 7, 8, 9)


def read_table(output_directory, name):
    """Read ``table<name>.json``."""
    return json.loads((output_directory / f"table{name}.json").read_text())


def list_measured_labels(output_directory, name):
    rows = read_table(output_directory, name)["rows"]
    return [row["label"] for row in rows if all(cell["ours"] is not None for cell in row["cells"])]


def list_paper_labels(table_number):
    return [row.label for row in load_paper_tables()[table_number].rows]


def build_market_argv(market, output_directory, table_numbers=MARKET_TABLE_NUMBERS):
    options = ["--market1501", market, "--out", output_directory, *MINIMAL_RUN_ARGUMENTS]
    return ["reproduce", "--table", *table_numbers, *options]
