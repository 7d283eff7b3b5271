"""Reproduces tables of the paper: plans and runs their jobs, and writes the comparisons."""

from collections.abc import Collection, Sequence
from itertools import chain
from pathlib import Path

from mscan.data_prep.errors import MscanError
from mscan.tools.evaluation.paper import load_paper_tables
from mscan.tools.reproduction.comparison import Comparison, compare_table
from mscan.tools.reproduction.execution import Runner
from mscan.tools.reproduction.measurement import Measurement, measure_extraction
from mscan.tools.reproduction.plan import Plan, PlanConfig, RowExtractions
from mscan.tools.reproduction.rendering import write_comparison
from mscan.tools.reproduction.table_specs import NEW_PROTOCOL_DATASETS, TableSpec, build_new_protocol_table


def select_tables(table_numbers: Sequence[int], dataset_names: Collection[str]) -> list[TableSpec]:
    """Return each requested table, once for each of its protocols whose dataset is in ``dataset_names``."""
    paper_tables = load_paper_tables()
    tables = []
    for number in dict.fromkeys(table_numbers):
        paper_table = paper_tables[number]
        candidates = [TableSpec.from_paper(paper_table)]
        if paper_table.tested_on.name in NEW_PROTOCOL_DATASETS:
            candidates.append(build_new_protocol_table(paper_table))
        available_tables = [table for table in candidates if table.tested_on.name in dataset_names]
        if not available_tables:
            raise MscanError(f"Table {number} needs its dataset: pass --{paper_table.tested_on.name} PATH")
        tables += available_tables
    return tables


def _measure_table(
    table: TableSpec, extractions_by_row: Sequence[RowExtractions], cache: dict[tuple[Path, str], Measurement]
) -> Comparison:
    """``cache`` holds measurements by features file and metric, since tables share rows."""
    measurements_by_row = []
    for row, extractions_by_seed in zip(table.rows, extractions_by_row, strict=True):
        for job in chain.from_iterable(extractions_by_seed):
            if (job.output_path, row.metric) not in cache:
                cache[job.output_path, row.metric] = measure_extraction(job, row.metric)
        measurements_by_row.append(
            [[cache[job.output_path, row.metric] for job in jobs] for jobs in extractions_by_seed]
        )
    return compare_table(table, measurements_by_row)


def reproduce_tables(
    table_numbers: Sequence[int], config: PlanConfig, runner: Runner, dry_run: bool = False
) -> list[Comparison]:
    """Run the unfinished jobs of the tables, and write each comparison into the output directory.

    With ``dry_run``, log the steps, write nothing and return an empty list.
    """
    tables = select_tables(table_numbers, config.sources)
    plan = Plan(config)
    extractions_by_table = []
    for table in tables:
        extractions_by_row = [plan.add_row(table, row) for row in table.rows]
        if not any(extractions_by_row):
            raise MscanError(f"Table {table.number} needs a trained model: pass --market1501 PATH")
        extractions_by_table.append(extractions_by_row)
    runner.log_estimate(plan.steps, list_steps=dry_run)
    if dry_run:
        return []

    config.output_directory.record_datasets(plan.datasets)
    runner.run_steps(plan.steps)
    comparisons = []
    cache: dict[tuple[Path, str], Measurement] = {}
    for table, extractions_by_row in zip(tables, extractions_by_table, strict=True):
        comparison = _measure_table(table, extractions_by_row, cache)
        write_comparison(comparison, config.output_directory.path, table.file_stem)
        comparisons.append(comparison)
    return comparisons
