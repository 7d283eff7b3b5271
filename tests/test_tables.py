"""Tables in each format. A cell must stay text."""

import csv

import pytest

from mscan.tools.tables import TABLE_FORMATS, format_table


def test_markdown_aligns_numbers_right_and_keeps_their_digits():
    assert format_table(["model", "mAP"], [["007", "53.80"], ["part", "+0.50"]]).splitlines() == [
        "| model   |   mAP |",
        "|:--------|------:|",
        "| 007     | 53.80 |",
        "| part    | +0.50 |",
    ]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("a|b", r"a\|b"),
        ("<img src=x>", r"\<img src=x>"),
        (r"\<b>", r"\\\<b>"),
        ("![a](b)", r"![a\](b)"),
        ("0002_c1.jpg [1, 2]", "0002_c1.jpg [1, 2]"),
    ],
)
def test_markdown_escapes_delimiters_html_and_links(cell, expected):
    assert format_table([""], [[cell]]).splitlines()[2].strip("| ") == expected


def test_csv_quotes_separators():
    rows = [['a,"b"', "[1.00, 2.00]"]]
    assert list(csv.reader(format_table(["name", "x"], rows, "csv").splitlines())) == [["name", "x"], *rows]


def test_csv_disables_formulas_in_text_but_keeps_signed_numbers():
    assert format_table(["name", "@x"], [["=1+1", "-0.36"], ["-", "+1.00"]], "csv") == "name,'@x\n'=1+1,-0.36\n-,+1.00"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["L_cls 5% #1 & $x$", "1"], r"L\_cls 5\% \#1 \& \$x\$ & 1 \\"),
        ([r"\input{a}|", "1"], r"\textbackslash{}input\{a\}\textbar{} & 1 \\"),
        (["[a]", "1"], r"{}[a] & 1 \\"),
        (["mscan-1", "-0.36 ± 1.80"], r"mscan-1 & $-$0.36 $\pm$ 1.80 \\"),
    ],
)
def test_latex_escapes_special_characters(cells, expected):
    lines = format_table(["", "x"], [cells], "latex").splitlines()
    assert lines[:2] == [r"\begin{tabular}{lr}", r"\toprule"]
    assert " ".join(lines[4].split()) == expected


@pytest.mark.parametrize("table_format", TABLE_FORMATS)
def test_control_characters_and_surrogates_are_escaped(table_format):
    table = format_table(["name"], [["\x1b[2J\nb\udcff"]], table_format)
    assert len(table.splitlines()) == len(format_table(["name"], [["b"]], table_format).splitlines())
    assert all(line.isprintable() for line in table.splitlines())
