"""The paper's published scores. ``paper.json`` is their only copy."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from mscan.tools.evaluation.labels import RANK_BY_KEY


@dataclass(frozen=True)
class PaperDataset:
    name: str
    variant: str | None = None  # CUHK03's boxes: "labeled" or "detected"


class PaperColumn(NamedTuple):
    """A path into the JSON output of ``mscan evaluate``."""

    query_mode: str
    score_key: str


@dataclass(frozen=True)
class PaperRow:
    label: str
    model: str
    trained_on: PaperDataset
    scores: tuple[float, ...]  # in percent, one per column
    metric: str = "euclidean"


@dataclass(frozen=True)
class PaperTable:
    number: int
    title: str
    tested_on: PaperDataset
    columns: tuple[PaperColumn, ...]
    rows: tuple[PaperRow, ...]


def load_paper_tables() -> dict[int, PaperTable]:
    """Return Tables 2 to 11 by number."""
    content = json.loads(Path(__file__).with_name("paper.json").read_bytes())
    return {table.number: table for table in msgspec.convert(content, list[PaperTable])}


def find_paper_cmc(model: str, trained_on: PaperDataset, tested_on: PaperDataset, query_mode: str) -> dict[int, float]:
    """Return the paper's Euclidean CMC scores of a model, in percent by rank. Empty if the paper reports none."""
    scores_by_rank = {}
    for table in load_paper_tables().values():
        for row in table.rows:
            if (row.model, row.trained_on, table.tested_on, row.metric) != (model, trained_on, tested_on, "euclidean"):
                continue
            for column, score in zip(table.columns, row.scores, strict=True):
                if column.query_mode == query_mode and column.score_key in RANK_BY_KEY:
                    scores_by_rank[RANK_BY_KEY[column.score_key]] = score
    return scores_by_rank
