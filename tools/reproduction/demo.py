"""The demo: the pipeline from prepare to report, on synthetic images."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mscan.data_prep.errors import MscanError
from mscan.data_prep.files import is_missing_or_empty, write_bytes
from mscan.data_prep.market1501 import SYNTHETIC_MARKER
from mscan.data_prep.specs import DatasetConfig
from mscan.data_prep.synthetic import write_market
from mscan.prototxt.recipe import ARCHITECTURES
from mscan.tools.engines.choice import Engine
from mscan.tools.evaluation.scores import Scores
from mscan.tools.extraction.job import ExtractJob
from mscan.tools.pages.report import render_report
from mscan.tools.progress import logger
from mscan.tools.reproduction.measurement import measure_extraction
from mscan.tools.reproduction.steps import Job, is_skippable
from mscan.tools.training.job import TrainJob
from mscan.tools.training.preparation import PrepareJob

REPORT_FILE = "report.html"
_COMMON_OVERRIDES = {"batch_size": 8, "dropout": 0.1}
# The architecture and the recipe overrides of each run, by name.
_RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    # At rate 0 the weights stay random, and only BatchNorm's statistics are updated.
    "untrained": ("body", {"iterations": 4, "rate": 0.0}),
    "body": ("body", {"iterations": 120, "step": 90, "rate": 0.002}),
    "part": ("part", {"iterations": 100, "step": 80, "rate": 0.0007}),
    "fusion": ("fusion", {"iterations": 20, "rate": 0.0002}),
}
_REPORTED_RUNS = ("fusion", "body", "part")  # The report's images come from the first.


def _create_dataset(output_directory: Path) -> Path:
    dataset_path = output_directory / "people"
    if not (dataset_path / SYNTHETIC_MARKER).is_file():
        if not is_missing_or_empty(output_directory):
            raise MscanError(f"--out {output_directory} exists and is not a demo's directory; use a new directory")
        logger.info(f"Drawing synthetic images into {dataset_path}.")
        write_market(dataset_path, train_identity_count=40, test_identity_count=30, images_per_camera=4)
    return dataset_path


def run_demo(
    output_directory: Path, engine: Engine, on_job_start: Callable[[Job], None]
) -> dict[str, dict[str, Scores]]:
    """Run or resume the demo, and return the scores by run name and query mode.

    ``on_job_start(job)`` is called before each job that is not skipped.
    """

    def run_job(job: Job) -> None:
        if not is_skippable(job):
            on_job_start(job)
            job.run()

    dataset_path = _create_dataset(output_directory)
    store_path = output_directory / "store"
    run_job(PrepareJob(dataset=DatasetConfig("market1501"), source=dataset_path, output_path=store_path))
    scores_by_run = {}
    for name, (model, overrides) in _RUNS.items():
        training = TrainJob(
            model=model,
            store_path=store_path,
            output_path=output_directory / name,
            engine=engine,
            overrides=overrides | _COMMON_OVERRIDES,
            weights=tuple(str(output_directory / source) for source in ARCHITECTURES[model].source_models),
        )
        run_job(training)
        features_path = output_directory / f"{name}.h5"
        extraction = ExtractJob(
            model=str(training.output_path),
            source=dataset_path,
            output_path=features_path,
            engine=engine,
            overwrite=features_path.exists(),
        )
        run_job(extraction)
        scores_by_run[name] = measure_extraction(extraction).scores
    report = render_report([output_directory / f"{name}.h5" for name in _REPORTED_RUNS], dataset_path)
    write_bytes(output_directory / REPORT_FILE, report)
    return scores_by_run
