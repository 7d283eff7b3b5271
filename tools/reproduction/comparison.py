"""The paper's scores beside ours, with the uncertainty of ours. Field names are the keys of ``tableN.json``."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mscan.tools.evaluation.paper import PaperColumn, PaperRow
from mscan.tools.evaluation.scores import Scores, average_splits
from mscan.tools.evaluation.uncertainty import Interval, compute_intervals, compute_standard_deviations
from mscan.tools.reproduction.measurement import Measurement
from mscan.tools.reproduction.table_specs import TableSpec

# One list per seed, with one measurement per features file. Empty if the row was not measured.
type RowMeasurements = Sequence[Sequence[Measurement]]


@dataclass(frozen=True)
class Cell:
    """One score, in percent. At most one of the interval and the two standard deviations is set."""

    query: str
    score: str
    paper: float | None
    ours: float | None = None  # the mean over seeds and splits
    difference: float | None = None  # ours - paper
    interval: Interval | None = None  # one seed and one split: 95% bootstrap over query identities
    split_std: float | None = None  # one seed and several splits
    split_values: tuple[float, ...] = ()
    seed_std: float | None = None  # several seeds, each averaged over its splits
    seed_values: tuple[float, ...] = ()


@dataclass(frozen=True)
class ComparisonRow:
    label: str
    method: str
    cells: tuple[Cell, ...]
    seeds: tuple[int, ...] = ()
    parameters: int | None = None
    flops: int | None = None  # per image


@dataclass(frozen=True)
class Comparison:
    table: int | None  # None unless it is a table of the paper
    title: str
    rows: tuple[ComparisonRow, ...]
    notes: tuple[str, ...]


def _add_uncertainty(cell: Cell, scores_by_seed: Sequence[Scores]) -> Cell:
    if len(scores_by_seed) > 1:
        seed_values = tuple(scores.get_percentage(cell.score) for scores in scores_by_seed)
        return replace(cell, seed_std=statistics.stdev(seed_values), seed_values=seed_values)
    scores = scores_by_seed[0]
    if scores.splits:
        split_values = tuple(split_scores.get_percentage(cell.score) for split_scores in scores.splits)
        return replace(cell, split_std=compute_standard_deviations(scores)[cell.score], split_values=split_values)
    return replace(cell, interval=compute_intervals(scores).get(cell.score))


def _compare_cell(column: PaperColumn, paper_score: float | None, measurements: RowMeasurements) -> Cell:
    cell = Cell(column.query_mode, column.score_key, paper_score)
    # Market-1501 without gt_bbox/ has no multiple query.
    if not measurements or column.query_mode not in measurements[0][0].scores:
        return cell
    scores_by_seed = [
        average_splits([measurement.scores[column.query_mode] for measurement in seed_measurements])
        for seed_measurements in measurements
    ]
    our_score = statistics.fmean(scores.get_percentage(column.score_key) for scores in scores_by_seed)
    difference = None if paper_score is None else our_score - paper_score
    return _add_uncertainty(replace(cell, ours=our_score, difference=difference), scores_by_seed)


def _describe_method(measurements: RowMeasurements) -> str:
    methods = dict.fromkeys(
        measurement.method for seed_measurements in measurements for measurement in seed_measurements
    )
    description = " or ".join(methods)
    first_seed_measurements = measurements[0]
    split_count = sum(len(measurement.scores["single_query"].splits) or 1 for measurement in first_seed_measurements)
    if split_count > 1:
        description += f", mean of {split_count} splits"
    if len(measurements) > 1:
        description += f", mean of {len(measurements)} seeds"
    return description


def _compare_row(table: TableSpec, row: PaperRow, measurements: RowMeasurements) -> ComparisonRow:
    paper_scores = row.scores or (None,) * len(table.columns)
    cells = tuple(
        _compare_cell(column, paper_score, measurements)
        for column, paper_score in zip(table.columns, paper_scores, strict=True)
    )
    if not measurements:
        return ComparisonRow(row.label, "not measured", cells)
    seeds = tuple(seed_measurements[0].seed for seed_measurements in measurements)
    cost = measurements[0][0].cost
    return ComparisonRow(row.label, _describe_method(measurements), cells, seeds, cost.parameter_count, cost.flop_count)


def compare_table(table: TableSpec, measurements_by_row: Sequence[RowMeasurements]) -> Comparison:
    """Compare each row of ``table`` with its measurements."""
    rows = []
    notes: dict[str, None] = {}  # an ordered set
    for row, measurements in zip(table.rows, measurements_by_row, strict=True):
        rows.append(_compare_row(table, row, measurements))
        for seed_measurements in measurements:
            notes |= dict.fromkeys(note for measurement in seed_measurements for note in measurement.notes)
    return Comparison(table.number, table.title, tuple(rows), tuple(notes))
