"""Selects the rows that ``mscan verify`` recomputes."""

from collections.abc import Collection, Sequence

from mscan.data_prep.errors import MscanError
from mscan.prototxt.recipe import ARCHITECTURES
from mscan.tools.evaluation.paper import PaperRow, PaperTable, load_paper_tables
from mscan.tools.reproduction.output_directory import format_directory_name
from mscan.tools.reproduction.table_specs import (
    CROSS_DATASET_TABLE_NUMBER,
    MARKET1501,
    MARKET1501_TABLE_NUMBER,
    VIPER,
    TableSpec,
    build_other_models_table,
)
from mscan.tools.runs.models import list_shipped_models

type RowsByTable = dict[TableSpec, list[PaperRow]]


def _list_known_models() -> list[str]:
    """Return the architectures, and the names of any other shipped Market-1501 models."""
    prefix = f"{format_directory_name(MARKET1501)}-"
    shipped_models = [name.removeprefix(prefix) for name in list_shipped_models() if name.startswith(prefix)]
    return list(dict.fromkeys([*ARCHITECTURES, *shipped_models]))


def _find_first_table(model: str) -> PaperTable | None:
    """Return the paper's first Market-1501 table that has ``model``."""
    for table in load_paper_tables().values():
        if table.tested_on == MARKET1501 and any(row.model == model for row in table.rows):
            return table
    return None


def _select_paper_rows(table_numbers: Sequence[int], model_names: Sequence[str]) -> RowsByTable:
    """Return the rows of the tables; only those of ``model_names`` unless it is empty."""
    rows_by_table = {}
    for number in table_numbers:
        table = TableSpec.from_paper(load_paper_tables()[number])
        rows_by_table[table] = [row for row in table.rows if row.model in model_names or not model_names]
        if not rows_by_table[table]:
            raise MscanError(f"--table {number} has none of --model {' '.join(model_names)}")
    selected_models = {row.model for rows in rows_by_table.values() for row in rows}
    for name in model_names:
        if name not in selected_models:
            raise MscanError(f"--model {name} is in none of --table {' '.join(map(str, table_numbers))}")
    return rows_by_table


def _select_market_rows(table_numbers: Sequence[int], model_names: Sequence[str]) -> RowsByTable:
    if not table_numbers and not model_names:
        return _select_paper_rows([MARKET1501_TABLE_NUMBER], [])
    known_models = _list_known_models()
    first_table_numbers = {}
    other_models = []
    for name in dict.fromkeys(model_names):
        if name not in known_models:
            raise MscanError(f"--model {name}: expected one of {', '.join(known_models)}")
        if table := _find_first_table(name):
            first_table_numbers[name] = table.number
        else:
            other_models.append(name)
    rows_by_table = _select_paper_rows(table_numbers or sorted(first_table_numbers.values()), list(first_table_numbers))
    if other_models:
        other_table = build_other_models_table(other_models)
        rows_by_table[other_table] = list(other_table.rows)
    return rows_by_table


def select_rows(
    table_numbers: Sequence[int], model_names: Sequence[str], dataset_names: Collection[str]
) -> RowsByTable:
    """Return the rows to recompute.

    Args:
        table_numbers: If empty, the first table of each of ``model_names``, or else Table 2.
        model_names: Restricts the rows of the Market-1501 tables. Models that are not the paper's get their own table.
        dataset_names: The available datasets. VIPeR adds Table 10's Market-1501 row.
    """
    has_market, has_viper = MARKET1501.name in dataset_names, VIPER.name in dataset_names
    if CROSS_DATASET_TABLE_NUMBER in table_numbers and not has_viper:
        raise MscanError(f"--table {CROSS_DATASET_TABLE_NUMBER} needs its dataset: pass --viper PATH")
    market_table_numbers = [number for number in table_numbers if number != CROSS_DATASET_TABLE_NUMBER]
    if not has_market and (market_table_numbers or model_names or not has_viper):
        raise MscanError("MARKET_DIR is required, except for Table 10 with --viper")
    rows_by_table = {}
    if market_table_numbers or model_names or (has_market and not table_numbers):
        rows_by_table = _select_market_rows(market_table_numbers, model_names)
    if has_viper:
        table = TableSpec.from_paper(load_paper_tables()[CROSS_DATASET_TABLE_NUMBER])
        rows_by_table[table] = [row for row in table.rows if row.trained_on == MARKET1501]
    return rows_by_table
