"""Recomputes tables from the shipped weights, and checks the scores against those published with the weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mscan.data_prep.errors import MscanError
from mscan.tools.engines.choice import Engine
from mscan.tools.evaluation.paper import PaperDataset, PaperRow
from mscan.tools.extraction.job import ExtractJob
from mscan.tools.reproduction.claims import CLAIM_QUERY_MODE, ClaimResult, evaluate_claims, write_claims
from mscan.tools.reproduction.comparison import Comparison, compare_table
from mscan.tools.reproduction.local import run_steps_locally
from mscan.tools.reproduction.measurement import Measurement, measure_extraction
from mscan.tools.reproduction.output_directory import OutputDirectory
from mscan.tools.reproduction.plan import Plan, PlanConfig
from mscan.tools.reproduction.published import SCORES_FILE, Percentages, read_published_scores
from mscan.tools.reproduction.rendering import write_comparison
from mscan.tools.reproduction.table_specs import (
    MARKET1501,
    TableSpec,
)
from mscan.tools.runs import models

# The features file, and so the measurement, that a row has: its model and the dataset that it is tested on.
type _RowKey = tuple[str, PaperDataset]


@dataclass(frozen=True)
class VerificationResult:
    comparisons: list[Comparison]
    verified_names: list[str]  # such as "body" and "fusion on viper"
    mismatches: list[str]
    claims: list[ClaimResult]


def _read_expected_scores(job: ExtractJob, tested_on: PaperDataset) -> dict[str, Percentages | None]:
    """Return the published scores of the job's model on ``tested_on``, by query mode."""
    location = models.locate_model(job.model)
    scores_path = location.run.path / SCORES_FILE
    published = read_published_scores(location.run.path)
    if published.model_sha256 != location.compute_sha256():
        raise MscanError(f"{location.weights_path} does not have the model_sha256 of {scores_path}")
    if tested_on == MARKET1501:
        return {"single_query": published.single_query, "multi_query": published.multi_query}
    if published.viper is None:
        raise MscanError(f"{scores_path} has no scores on {tested_on.name}")
    return {"single_query": published.viper.single_query}


def _find_mismatches(
    name: str,
    table: TableSpec,
    measurement: Measurement,
    expected_scores: Mapping[str, Percentages | None],
    tolerance: float,
) -> list[str]:
    mismatches = []
    for query_mode, key in table.columns:
        expected = (expected_scores[query_mode] or {}).get(key)
        actual = measurement.scores[query_mode].get_percentage(key) if query_mode in measurement.scores else None
        if actual is None or expected is None or abs(actual - expected) > tolerance:
            actual_text, expected_text = (
                "missing" if value is None else f"{value:.2f}" for value in (actual, expected)
            )
            mismatches.append(f"{name} {query_mode} {key} is {actual_text} here and {expected_text} as published")
    return mismatches


def verify_rows(
    rows_by_table: Mapping[TableSpec, Sequence[PaperRow]],
    sources: Mapping[str, Path],
    engine: Engine,
    output_directory: OutputDirectory,
    tolerance: float,
) -> VerificationResult:
    """Extract and score each model once per dataset, and write the tables and the claims into ``output_directory``.

    Args:
        rows_by_table: The result of ``row_selection.select_rows``.
        sources: The path of each dataset, by name.
        engine: The engine that extracts the features.
        output_directory: Features files that it already has for the same weights and engine are reused.
        tolerance: The largest accepted difference from a published score, in percentage points.
    """
    plan = Plan(
        PlanConfig(output_directory=output_directory, sources=sources, training_engine=engine, extraction_engine=engine)
    )
    extractions: dict[_RowKey, tuple[TableSpec, ExtractJob]] = {}
    for table, rows in rows_by_table.items():
        for row in rows:
            extractions[row.model, table.tested_on] = table, plan.add_shipped_row(table, row)
    # Read these first: an extraction takes minutes.
    expected_scores = {key: _read_expected_scores(job, table.tested_on) for key, (table, job) in extractions.items()}
    output_directory.record_datasets(plan.datasets)
    run_steps_locally(plan.steps)

    measurements = {key: measure_extraction(job) for key, (_, job) in extractions.items()}
    verified_names, mismatches = [], []
    for key, (table, _) in extractions.items():
        model, tested_on = key
        name = model if tested_on == MARKET1501 else f"{model} on {tested_on.name}"
        verified_names.append(name)
        mismatches += _find_mismatches(name, table, measurements[key], expected_scores[key], tolerance)

    comparisons = []
    for table, rows in rows_by_table.items():
        measurements_by_row = [
            [[measurements[row.model, table.tested_on]]] if row in rows else [] for row in table.rows
        ]
        comparisons.append(compare_table(table, measurements_by_row))
        write_comparison(comparisons[-1], output_directory.path, table.file_stem)

    market_scores = {
        model: measurement.scores[CLAIM_QUERY_MODE]
        for (model, tested_on), measurement in measurements.items()
        if tested_on == MARKET1501
    }
    if claims := evaluate_claims(market_scores):
        write_claims(claims, output_directory.path)
    return VerificationResult(comparisons, verified_names, mismatches, claims)
