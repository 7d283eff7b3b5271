"""Formats a comparison as Markdown, LaTeX and CSV, and writes its files."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from mscan.data_prep.files import write_bytes
from mscan.data_prep.json_files import write_json
from mscan.tools.evaluation.labels import QUERY_MODE_LABELS, SCORE_LABELS
from mscan.tools.evaluation.uncertainty import format_interval
from mscan.tools.reproduction.comparison import Cell, Comparison, ComparisonRow
from mscan.tools.tables import TABLE_FORMATS, escape_unprintable, format_table

MISSING_VALUE = "-"
_CSV_HEADER = (
    "label",
    "query",
    "score",
    "paper",
    "ours",
    "difference",
    "interval_low",
    "interval_high",
    "split_std",
    "seed_std",
    "parameters",
    "flops",
    "method",
    "notes",
)
_CSV_TEXT_COLUMNS = tuple(map(_CSV_HEADER.index, ("label", "method", "notes")))


def format_document(title: str, table_text: str, remarks: Sequence[str], table_format: str) -> str:
    """Return a formatted table with its title and remarks. In LaTeX they are comments; CSV has neither."""
    if table_format == "csv":
        return f"{table_text}\n"
    if table_format == "latex":
        comments = [f"% {escape_unprintable(line)}" for line in (title, *remarks)]
        return "\n".join([*comments, table_text]) + "\n"
    bullets = "\n".join(f"- {escape_unprintable(remark)}" for remark in remarks)
    return f"{title}\n\n{table_text}\n\n{bullets}\n"


def _format_number(value: float | None, format_spec: str) -> str:
    return MISSING_VALUE if value is None else format(value, format_spec)


def _format_column_names(cells: Sequence[Cell]) -> list[str]:
    if len({cell.query for cell in cells}) == 1:
        return [SCORE_LABELS[cell.score] for cell in cells]
    return [f"{QUERY_MODE_LABELS[cell.query].removesuffix(' query')} {SCORE_LABELS[cell.score]}" for cell in cells]


def _format_row_lines(row: ComparisonRow) -> list[list[str]]:
    """Return the table lines of one model, without those that have no value."""
    cells = row.cells
    texts_by_line = {
        "paper": [_format_number(cell.paper, ".2f") for cell in cells],
        "ours": [_format_number(cell.ours, ".2f") for cell in cells],
        "difference": [_format_number(cell.difference, "+.2f") for cell in cells],
        "95% interval": [format_interval(cell.interval) if cell.interval else MISSING_VALUE for cell in cells],
        "SD over splits": [_format_number(cell.split_std, ".2f") for cell in cells],
        "SD over seeds": [_format_number(cell.seed_std, ".2f") for cell in cells],
    }
    cost_texts = [
        _format_number(row.parameters and row.parameters / 1e6, ".2f"),
        _format_number(row.flops and row.flops / 1e9, ".2f"),
    ]
    lines: list[list[str]] = []
    for line_name, texts in texts_by_line.items():
        label = "" if lines else row.label
        if line_name == "ours":
            lines.append([label, line_name, *texts, *cost_texts])
        elif set(texts) != {MISSING_VALUE}:
            lines.append([label, line_name, *texts, "", ""])
    return lines


def _format_csv(comparison: Comparison) -> str:
    """Return one record per score, unrounded."""
    records = []
    for row in comparison.rows:
        for cell in row.cells:
            values = [row.label, cell.query, cell.score, cell.paper, cell.ours, cell.difference]
            values += [*(cell.interval or (None, None)), cell.split_std, cell.seed_std]
            values += [row.parameters, row.flops, row.method, "; ".join(comparison.notes)]
            records.append(["" if value is None else str(value) for value in values])
    return format_table(_CSV_HEADER, records, "csv", _CSV_TEXT_COLUMNS) + "\n"


def format_comparison(comparison: Comparison, table_format: str = "markdown") -> str:
    """Return ``comparison`` in ``table_format``, a key of ``TABLE_FORMATS``."""
    if table_format == "csv":
        return _format_csv(comparison)
    header = ["", "", *_format_column_names(comparison.rows[0].cells), "M params", "GFLOPs"]
    lines = [line for row in comparison.rows for line in _format_row_lines(row)]
    heading = "Not in the paper" if comparison.table is None else f"Table {comparison.table}"
    remarks = [f"{row.label}: {row.method}." for row in comparison.rows]
    remarks += [f"Note: {note}." for note in comparison.notes]
    table_text = format_table(header, lines, table_format, text_columns=(0, 1))
    return format_document(f"{heading}: {comparison.title}", table_text, remarks, table_format)


def write_comparison(comparison: Comparison, output_directory: Path, file_stem: str) -> None:
    """Write ``file_stem`` as .json and in each of ``TABLE_FORMATS``."""
    write_json(output_directory / f"{file_stem}.json", asdict(comparison))
    for table_format, suffix in TABLE_FORMATS.items():
        write_bytes(output_directory / f"{file_stem}{suffix}", format_comparison(comparison, table_format).encode())
