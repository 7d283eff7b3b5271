"""The paper's claims that one model beats another on Market-1501, tested with paired bootstrap intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from mscan.data_prep.files import write_bytes
from mscan.data_prep.json_files import write_json
from mscan.tools.evaluation.labels import SCORE_LABELS
from mscan.tools.evaluation.paper import PaperColumn, load_paper_tables
from mscan.tools.evaluation.scores import Scores
from mscan.tools.evaluation.uncertainty import Interval, compute_paired_intervals, format_interval
from mscan.tools.reproduction.rendering import format_document
from mscan.tools.tables import TABLE_FORMATS, format_table

CLAIM_QUERY_MODE = "single_query"
_SCORE_KEYS = ("rank1", "mAP")
_FILE_STEM = "claims"
_TITLE = "The paper's claims: differences on Market-1501, single query"
_REMARKS = (
    "Ours is followed by its 95% paired bootstrap interval over query identities.",
    "A claim holds for a score if the interval is above zero; it is inconclusive if the interval contains zero.",
    "Each model is one training run: the intervals do not cover the variation between seeds.",
)


class Claim(NamedTuple):
    description: str
    table_number: int
    model: str  # which the paper reports as better than ``baseline``
    baseline: str


CLAIMS = (
    Claim("MSCAN-2 over MSCAN-1", 7, "mscan-2", "mscan-1"),
    Claim("MSCAN-3 over MSCAN-2", 7, "body", "mscan-2"),
    Claim("MSCAN-4 over MSCAN-3", 7, "mscan-4", "body"),
    Claim("latent over rigid parts", 8, "part", "part-rigid"),
    Claim("with over without L_loc", 9, "part", "part-noloc"),
    Claim("part over body", 2, "part", "body"),
    Claim("fusion over body", 2, "fusion", "body"),
    Claim("fusion over part", 2, "fusion", "part"),
)


@dataclass(frozen=True)
class Difference:
    """The model's score minus the baseline's, in percentage points. Field names are keys of ``claims.json``."""

    score: str
    paper: float
    ours: float
    interval: Interval | None  # None with fewer than two query identities


@dataclass(frozen=True)
class ClaimResult:
    claim: str
    table: int
    differences: tuple[Difference, ...]
    holds: str


def decide_verdict(differences: Sequence[Difference]) -> str:
    """Return "yes", "no", "mixed", "inconclusive", or "<score> only", by the side of zero on which each interval is."""
    supported_keys = [item.score for item in differences if item.interval and item.interval.low > 0]
    is_contradicted = any(item.interval and item.interval.high < 0 for item in differences)
    if is_contradicted:
        return "mixed" if supported_keys else "no"
    if len(supported_keys) == len(differences):
        return "yes"
    return f"{SCORE_LABELS[supported_keys[0]]} only" if supported_keys else "inconclusive"


def _evaluate_claim(claim: Claim, scores: Scores, baseline_scores: Scores) -> ClaimResult:
    table = load_paper_tables()[claim.table_number]
    paper_scores = {row.model: row.scores for row in table.rows}
    intervals = compute_paired_intervals(baseline_scores, scores)
    differences = []
    for key in _SCORE_KEYS:
        column_index = table.columns.index(PaperColumn(CLAIM_QUERY_MODE, key))
        paper_difference = paper_scores[claim.model][column_index] - paper_scores[claim.baseline][column_index]
        our_difference = scores.get_percentage(key) - baseline_scores.get_percentage(key)
        differences.append(Difference(key, round(paper_difference, 2), our_difference, intervals.get(key)))
    return ClaimResult(claim.description, claim.table_number, tuple(differences), decide_verdict(differences))


def evaluate_claims(scores_by_model: Mapping[str, Scores]) -> list[ClaimResult]:
    """Evaluate each claim whose two models are in ``scores_by_model`` (single-query scores of the same queries)."""
    return [
        _evaluate_claim(claim, scores_by_model[claim.model], scores_by_model[claim.baseline])
        for claim in CLAIMS
        if claim.model in scores_by_model and claim.baseline in scores_by_model
    ]


def format_claims(results: Sequence[ClaimResult], table_format: str = "markdown") -> str:
    """Return one row per claim in ``table_format``, a key of ``TABLE_FORMATS``."""
    header = ["claim", "table"]
    for key in _SCORE_KEYS:
        header += [f"{SCORE_LABELS[key]}: paper", f"{SCORE_LABELS[key]}: ours"]
    header.append("holds")
    rows = []
    for result in results:
        row = [result.claim, str(result.table)]
        for difference in result.differences:
            interval_text = f" {format_interval(difference.interval, signed=True)}" if difference.interval else ""
            row += [f"{difference.paper:+.2f}", f"{difference.ours:+.2f}{interval_text}"]
        rows.append([*row, result.holds])
    table_text = format_table(header, rows, table_format, text_columns=(0, len(header) - 1))
    return format_document(_TITLE, table_text, _REMARKS, table_format)


def write_claims(results: Sequence[ClaimResult], output_directory: Path) -> None:
    """Write ``claims`` as .json and in each of ``TABLE_FORMATS``."""
    write_json(output_directory / f"{_FILE_STEM}.json", {"rows": [asdict(result) for result in results]})
    for table_format, suffix in TABLE_FORMATS.items():
        write_bytes(output_directory / f"{_FILE_STEM}{suffix}", format_claims(results, table_format).encode())
