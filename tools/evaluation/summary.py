"""Scores with their uncertainty, as the JSON objects and the tables that ``mscan evaluate`` prints."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mscan.tools.evaluation.labels import QUERY_MODE_LABELS, SCORE_LABELS
from mscan.tools.evaluation.scores import Scores
from mscan.tools.evaluation.uncertainty import (
    Interval,
    compute_intervals,
    compute_paired_intervals,
    compute_standard_deviations,
)

type Summary = dict[str, Any]  # the JSON object of one query mode; docs/evaluation.md lists its keys
type FileSummary = dict[str, Summary]  # by query mode

_SCORE_STATISTIC = "score"


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    text_columns: range


def summarise_scores(scores: Scores, seed: int = 1, baseline: Scores | None = None) -> Summary:
    """Return ``scores.to_percentages()`` with its uncertainty, and its differences from ``baseline`` if given."""
    summary = scores.to_percentages()
    if scores.splits:
        summary["standard_deviations"] = compute_standard_deviations(scores)
        summary["splits"] = [{key: split.get_percentage(key) for key in scores.score_keys} for split in scores.splits]
    else:
        summary["intervals"] = compute_intervals(scores, seed)
    if baseline is not None:
        summary["differences"] = {key: summary[key] - baseline.get_percentage(key) for key in scores.score_keys}
        summary["difference_intervals"] = compute_paired_intervals(baseline, scores, seed)
    return summary


def summarise_file(
    scores_by_mode: dict[str, Scores], seed: int = 1, baseline: dict[str, Scores] | None = None
) -> FileSummary:
    """Summarise each query mode. A mode that ``baseline`` lacks gets no differences."""
    return {
        query_mode: summarise_scores(scores, seed, baseline.get(query_mode) if baseline else None)
        for query_mode, scores in scores_by_mode.items()
    }


def describe_unmatched_queries(scores_by_mode: dict[str, Scores]) -> list[str]:
    """Return one sentence for each query mode that has queries without a good gallery item."""
    return [
        f"{QUERY_MODE_LABELS[query_mode]}: {scores.unmatched_count:,} of {scores.query_count:,} queries have no match, "
        f"and {'score 0' if 'mAP' in scores.score_keys else 'are excluded'}."
        for query_mode, scores in scores_by_mode.items()
        if scores.unmatched_count
    ]


def build_score_table(
    file_summaries: Sequence[tuple[str, FileSummary]], per_split: bool = False, repeat_labels: bool = False
) -> Table:
    """Lay out the summaries of files with one protocol: a column for each score, and a row for each statistic.

    Args:
        file_summaries: The name and the summary of each file.
        per_split: Whether to add a row for each split.
        repeat_labels: Whether every row names its query mode, file and statistic, as a spreadsheet needs. Otherwise
            a label is written once, and the table of a single file has one label column.
    """
    keys = [key for key in SCORE_LABELS if key in file_summaries[0][1]["single_query"]]
    score_labels = [SCORE_LABELS[key] for key in keys]
    rows = [
        [query_mode_label, file_name, *row]
        for query_mode, query_mode_label in QUERY_MODE_LABELS.items()
        for file_name, file_summary in file_summaries
        if query_mode in file_summary
        for row in _format_statistics(file_summary[query_mode], keys, per_split)
    ]
    if repeat_labels:
        return Table(["query", "file", "statistic", *score_labels], rows, range(3))
    if len(file_summaries) == 1:
        rows = [[label if statistic == _SCORE_STATISTIC else statistic, *cells] for label, _, statistic, *cells in rows]
        return Table(["", *score_labels], rows, range(1))
    return Table(["query", "file", "", *score_labels], _blank_repeated_labels(rows), range(3))


def _blank_repeated_labels(rows: list[list[str]]) -> list[list[str]]:
    blanked_rows, previous_label = [], None
    for label, file_name, statistic, *cells in rows:
        shown_label = label if label != previous_label else ""
        shown_file_name = file_name if statistic == _SCORE_STATISTIC else ""
        blanked_rows.append([shown_label, shown_file_name, statistic, *cells])
        previous_label = label
    return blanked_rows


def _format_statistics(summary: Summary, keys: list[str], per_split: bool) -> list[list[str]]:
    """Return a row for each statistic in ``summary``: its name, then its value for each of ``keys``."""
    unsigned_statistics = {_SCORE_STATISTIC: summary}
    unsigned_statistics |= _split_intervals("95%", summary.get("intervals", {}))
    if "splits" in summary:
        unsigned_statistics[f"SD of {len(summary['splits'])} splits"] = summary["standard_deviations"]
        if per_split:
            unsigned_statistics |= {f"split {number}": values for number, values in enumerate(summary["splits"], 1)}
    signed_statistics = {}
    if "differences" in summary:
        signed_statistics["difference"] = summary["differences"]
        signed_statistics |= _split_intervals("paired 95%", summary["difference_intervals"])
    return [
        [name, *(format(values[key], number_format) for key in keys)]
        for statistics, number_format in ((unsigned_statistics, ".2f"), (signed_statistics, "+.2f"))
        for name, values in statistics.items()
    ]


def _split_intervals(prefix: str, intervals: dict[str, Interval]) -> dict[str, dict[str, float]]:
    if not intervals:
        return {}
    return {
        f"{prefix} low": {key: interval.low for key, interval in intervals.items()},
        f"{prefix} high": {key: interval.high for key, interval in intervals.items()},
    }
