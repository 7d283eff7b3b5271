"""Formats a table of strings as Markdown, CSV or LaTeX. The content of a cell is never interpreted as markup."""

import csv
import io
import re
from collections.abc import Collection, Sequence

TABLE_FORMATS = {"markdown": ".md", "csv": ".csv", "latex": ".tex"}  # the file suffix of each format

# The characters that end a cell or start HTML or a link, with any backslashes that would cancel their escape.
_MARKDOWN_SYNTAX = re.compile(r"(\\*)([|<]|\](?=\())")
_SPREADSHEET_FORMULA_PREFIXES = ("=", "+", "-", "@")
# Characters that tabulate leaves as they are, and that LaTeX's default font encoding lacks.
_LATEX_SYMBOLS = str.maketrans({"|": r"\textbar{}", "±": r"$\pm$", "\N{MINUS SIGN}": "$-$"})


def escape_unprintable(text: str) -> str:
    """Replace control characters, and the surrogates of a non-UTF-8 file name, by their escape sequences."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    table_format: str = "markdown",
    text_columns: Collection[int] = (0,),
) -> str:
    """Return a table without a final newline.

    Args:
        header: The column titles.
        rows: The cells, as plain text.
        table_format: A key of ``TABLE_FORMATS``. Markdown is aligned for a terminal. LaTeX is a booktabs ``tabular``.
        text_columns: The indices of the left-aligned columns. The others hold numbers, and are right-aligned.
    """
    table = [[escape_unprintable(cell) for cell in row] for row in (header, *rows)]
    match table_format:
        case "markdown":
            return _format_markdown(table, text_columns)
        case "csv":
            return _format_csv(table, text_columns)
        case "latex":
            return _format_latex(table, text_columns)
    raise ValueError(f"table_format is {table_format!r}; expected one of {', '.join(TABLE_FORMATS)}")


def _tabulate(table: list[list[str]], text_columns: Collection[int], tabulate_format: str) -> str:
    from tabulate import tabulate

    header, *rows = table
    alignments = ["left" if index in text_columns else "right" for index in range(len(header))]
    # Without any row, tabulate omits the column specification.
    return tabulate(rows or [[""] * len(header)], header, tabulate_format, colalign=alignments, disable_numparse=True)


def _format_markdown(table: list[list[str]], text_columns: Collection[int]) -> str:
    escaped_table = [[_MARKDOWN_SYNTAX.sub(r"\1\1\\\2", cell) for cell in row] for row in table]
    return _tabulate(escaped_table, text_columns, "pipe")


def _quote_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return f"'{text}" if len(text) > 1 and text.lstrip().startswith(_SPREADSHEET_FORMULA_PREFIXES) else text


def _format_csv(table: list[list[str]], text_columns: Collection[int]) -> str:
    header, *rows = table
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_quote_formula, header))
    for row in rows:
        writer.writerow(_quote_formula(cell) if index in text_columns else cell for index, cell in enumerate(row))
    return buffer.getvalue().removesuffix("\n")


def _format_latex(table: list[list[str]], text_columns: Collection[int]) -> str:
    header, *rows = table
    signed_rows = [
        [
            cell if index in text_columns else re.sub(r"-(?=\d)", "\N{MINUS SIGN}", cell)
            for index, cell in enumerate(row)
        ]
        for row in rows
    ]
    latex = _tabulate([header, *signed_rows], text_columns, "latex_booktabs").translate(_LATEX_SYMBOLS)
    # At the start of a row, "[" and "*" would be read as arguments of the preceding \\ or rule.
    return re.sub(r"(?m)^( *)(?=[\[*])", r"\1{}", latex)
