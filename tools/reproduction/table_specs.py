"""The tables that can be measured: the paper's, and two for which it has no scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from mscan.tools.evaluation.paper import PaperColumn, PaperDataset, PaperRow, PaperTable, load_paper_tables

MARKET1501 = PaperDataset("market1501")
VIPER = PaperDataset("viper")
MARKET1501_TABLE_NUMBER = 2
CROSS_DATASET_TABLE_NUMBER = 10

# The 767/700 protocol replaces the paper's 20 splits of CUHK03, and is reported with mAP.
NEW_PROTOCOL_DATASETS = {"cuhk03": "cuhk03-np"}
_NEW_PROTOCOL_COLUMNS = tuple(PaperColumn("single_query", key) for key in ("rank1", "rank5", "rank10", "mAP"))


@dataclass(frozen=True)
class TableSpec:
    """A table to measure. A row's ``scores`` is empty if the paper has none."""

    file_stem: str
    number: int | None  # None unless it is a table of the paper
    title: str
    tested_on: PaperDataset
    columns: tuple[PaperColumn, ...]
    rows: tuple[PaperRow, ...]

    @classmethod
    def from_paper(cls, table: PaperTable) -> Self:
        return cls(f"table{table.number}", table.number, table.title, table.tested_on, table.columns, table.rows)


def build_new_protocol_table(table: PaperTable) -> TableSpec:
    """Return the rows of Table 3 or 4 under CUHK03's 767/700 protocol."""
    dataset = replace(table.tested_on, name=NEW_PROTOCOL_DATASETS[table.tested_on.name])
    rows = tuple(PaperRow(row.label, row.model, dataset, ()) for row in table.rows)
    title = f"{table.title}, 767/700 protocol"
    return TableSpec(f"table{table.number}-np", None, title, dataset, _NEW_PROTOCOL_COLUMNS, rows)


def build_other_models_table(models: Sequence[str]) -> TableSpec:
    """Return a Market-1501 table of models that are in none of the paper's tables."""
    columns = load_paper_tables()[MARKET1501_TABLE_NUMBER].columns
    rows = tuple(PaperRow(model, model, MARKET1501, ()) for model in models)
    return TableSpec("other-models", None, "Other models, on Market-1501", MARKET1501, columns, rows)
