"""Comparisons and claims, from constructed scores."""

import csv
import io

import numpy as np
import pytest

from mscan.tools.evaluation.labels import RANK_BY_KEY
from mscan.tools.evaluation.paper import load_paper_tables
from mscan.tools.evaluation.scores import Scores
from mscan.tools.evaluation.uncertainty import Interval
from mscan.tools.nets.cost import Cost
from mscan.tools.reproduction.claims import Difference, decide_verdict, evaluate_claims, format_claims
from mscan.tools.reproduction.comparison import compare_table
from mscan.tools.reproduction.measurement import Measurement
from mscan.tools.reproduction.rendering import format_comparison
from mscan.tools.reproduction.table_specs import TableSpec

QUERY_COUNT = 100


def create_scores(percentage):
    """Return scores of 100 queries, each with its own identity. The first ``percentage`` score 1, the others 0."""
    values = (np.arange(QUERY_COUNT) < percentage).astype(float)
    query_scores = dict.fromkeys([*RANK_BY_KEY, "mAP"], values)
    return Scores(np.full(50, values.mean()), 0, np.arange(QUERY_COUNT), np.ones(QUERY_COUNT), query_scores)


def compare_first_row(percentages_by_seed, table_number=3, note="a note"):
    """Compare a table whose first row has one features file per percentage."""
    measurements = [
        [
            Measurement({"single_query": create_scores(value)}, "method", (note,), seed, Cost(2e6, 3e9))
            for value in values
        ]
        for seed, values in enumerate(percentages_by_seed, 1)
    ]
    return compare_table(TableSpec.from_paper(load_paper_tables()[table_number]), [measurements, [], []])


def test_one_split_has_a_bootstrap_interval():
    cell = compare_first_row([[50]]).rows[0].cells[0]
    assert cell.interval == pytest.approx((40, 60), abs=1.5)  # 50 +- 1.96 * 5 for a binomial
    assert cell.split_std is None and cell.seed_std is None


def test_several_splits_have_their_values_and_standard_deviation():
    cell = compare_first_row([[50, 60, 70]]).rows[0].cells[0]
    assert (cell.ours, cell.split_std, *cell.split_values) == pytest.approx((60, 10, 50, 60, 70))
    assert cell.interval is None


def test_seeds_are_averaged_over_their_splits_first():
    row = compare_first_row([[0, 40], [10, 50], [20, 60]]).rows[0]
    assert (row.cells[0].ours, row.cells[0].seed_std, *row.cells[0].seed_values) == pytest.approx((30, 10, 20, 30, 40))
    assert row.method == "method, mean of 2 splits, mean of 3 seeds"


def test_missing_query_mode_is_not_measured():
    cells = compare_first_row([[50]], table_number=2).rows[0].cells
    assert [cell.ours for cell in cells] == [50, 50, None, None]


def test_markdown_has_the_scores_deviations_and_cost():
    lines = format_comparison(compare_first_row([[50, 60, 70]])).splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[4:10]]
    assert cells == [
        ["Body", "paper", "64.95", "89.82", "94.58", "97.56", "", ""],
        ["", "ours", "60.00", "60.00", "60.00", "60.00", "2.00", "6.00"],
        ["", "difference", "-4.95", "-29.82", "-34.58", "-37.56", "", ""],
        ["", "SD over splits", "10.00", "10.00", "10.00", "10.00", "", ""],
        ["Part", "paper", "62.74", "88.53", "93.97", "97.21", "", ""],
        ["", "ours", "-", "-", "-", "-", "-", "-"],
    ]
    assert "- Part: not measured." in lines and "- Note: a note." in lines


def test_multiline_note_stays_a_latex_comment():
    latex = format_comparison(compare_first_row([[50]], note="first\n\\input{second}"), "latex")
    assert [line[0] for line in latex.splitlines() if "second" in line] == ["%"]


def test_note_stays_one_csv_field():
    text = format_comparison(compare_first_row([[50]], note='a, "b"'), "csv")
    assert {record["notes"] for record in csv.DictReader(io.StringIO(text))} == {'a, "b"'}


@pytest.mark.parametrize(
    ("rank1_interval", "map_interval", "expected"),
    [
        (Interval(0.1, 2), Interval(1, 2), "yes"),
        (Interval(-1, 2), Interval(1, 2), "mAP only"),
        (Interval(1, 2), Interval(0, 2), "rank-1 only"),
        (Interval(-1, 1), Interval(-1, 0), "inconclusive"),
        (Interval(-2, -1), Interval(-1, 1), "no"),
        (Interval(-2, -1), Interval(1, 2), "mixed"),
        (None, None, "inconclusive"),
    ],
)
def test_verdict_follows_the_intervals(rank1_interval, map_interval, expected):
    differences = [Difference("rank1", 1, 1, rank1_interval), Difference("mAP", 1, 1, map_interval)]
    assert decide_verdict(differences) == expected


def test_claims_have_the_differences_of_the_paper():
    models = ("mscan-1", "mscan-2", "body", "mscan-4", "part-rigid", "part-noloc", "part", "fusion")
    results = evaluate_claims(dict.fromkeys(models, create_scores(50)))
    assert {result.claim: [difference.paper for difference in result.differences] for result in results} == {
        "MSCAN-2 over MSCAN-1": [6.83, 7.34],
        "MSCAN-3 over MSCAN-2": [3.24, 3.22],
        "MSCAN-4 over MSCAN-3": [0.80, 0.73],
        "latent over rigid parts": [3.27, 3.73],
        "with over without L_loc": [9.03, 8.06],
        "part over body": [0.80, 0.92],
        "fusion over body": [4.86, 5.12],
        "fusion over part": [4.06, 4.20],
    }


def test_claim_uses_a_paired_interval():
    # The unpaired intervals of 50% and 58% overlap. The models differ on 8 queries, all in one direction.
    [result] = evaluate_claims({"part": create_scores(58), "part-rigid": create_scores(50), "plus": create_scores(90)})
    assert result.differences[0].ours == pytest.approx(8)
    assert result.differences[0].interval == pytest.approx((3, 14), abs=1.01)
    assert result.holds == "yes" and "+8.00 [+" in format_claims([result])


def test_claim_with_the_opposite_sign_does_not_hold():
    [result] = evaluate_claims({"part": create_scores(50), "body": create_scores(58)})
    assert (result.claim, result.holds) == ("part over body", "no")
