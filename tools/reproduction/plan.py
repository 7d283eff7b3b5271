"""Plans the steps behind each row of a table. Rows that share a model share its steps."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mscan.data_prep.dataset import Dataset
from mscan.data_prep.datasets import read_dataset
from mscan.data_prep.errors import MscanError
from mscan.data_prep.specs import DATASET_SPECS, DatasetConfig
from mscan.prototxt.recipe import ARCHITECTURES, Recipe
from mscan.tools.engines.choice import Engine
from mscan.tools.evaluation.paper import PaperDataset, PaperRow
from mscan.tools.extraction.job import ExtractJob
from mscan.tools.progress import logger
from mscan.tools.reproduction import estimates
from mscan.tools.reproduction.output_directory import OutputDirectory, format_directory_name
from mscan.tools.reproduction.overrides import RecipeOverrides
from mscan.tools.reproduction.published import find_shipped_model
from mscan.tools.reproduction.steps import Step
from mscan.tools.reproduction.table_specs import MARKET1501, VIPER, TableSpec
from mscan.tools.runs.models import locate_model
from mscan.tools.training.job import TrainJob
from mscan.tools.training.preparation import PrepareJob

# Table 11: the dataset whose model is fine-tuned, by target dataset.
_FINE_TUNING_SOURCES = {VIPER: MARKET1501}

# One list per seed, with one extraction per training split. Empty if the row's model is not available.
type RowExtractions = list[list[ExtractJob]]


@dataclass(frozen=True, kw_only=True)
class PlanConfig:
    output_directory: OutputDirectory
    sources: Mapping[str, Path]  # by dataset name
    training_engine: Engine
    extraction_engine: Engine
    overrides: RecipeOverrides = field(default_factory=RecipeOverrides)
    split_count: int | None = None  # default: the paper's
    reusable_models: Collection[str] = ()  # architectures whose shipped model may replace a training
    gpu_engines: Collection[Engine] = ()  # the engines that will run on a GPU; for estimates only


@dataclass(frozen=True)
class _PlannedModel:
    reference: str  # as jobs take it
    name: str  # in the names of its features files
    architecture: str
    trained_on: PaperDataset
    dependencies: tuple[Path, ...] = ()  # its run directory; empty for a shipped model


class Plan:
    """Accumulates steps, in dependency order, as rows are added."""

    def __init__(self, config: PlanConfig) -> None:
        self._config = config
        self._steps_by_output: dict[Path, Step] = {}
        self.datasets: dict[PaperDataset, Dataset] = {}

    @property
    def steps(self) -> list[Step]:
        return list(self._steps_by_output.values())

    def add_row(self, table: TableSpec, row: PaperRow) -> RowExtractions:
        """Add the steps that ``row`` needs, and return the extractions that it is scored from."""
        if row.trained_on == table.tested_on:
            splits = self._list_splits(table.tested_on)
        else:  # Table 10 transfers the model of the first split.
            splits = [1 if DATASET_SPECS[row.trained_on.name].paper_split_count else None]
        row_extractions: RowExtractions = []
        for seed in self._config.overrides.get_seeds(row.model, row.trained_on in _FINE_TUNING_SOURCES):
            models = [self._add_model(row.trained_on, row.model, split, seed) for split in splits]
            jobs = [self._add_extraction(model, table.tested_on) for model in models if model]
            if jobs and jobs not in row_extractions:  # Without its dataset, one shipped model serves every seed.
                row_extractions.append(jobs)
        return row_extractions

    def add_shipped_row(self, table: TableSpec, row: PaperRow) -> ExtractJob:
        """Add the extraction of the row's shipped model, and return it."""
        model = self._find_shipped_model(row.trained_on, row.model)
        if model is None:
            raise MscanError(f"{format_directory_name(row.trained_on, row.model)} is missing from this copy of mscan")
        return self._add_extraction(model, table.tested_on)

    def _add_step(self, step: Step) -> Path:
        self._steps_by_output.setdefault(step.job.output_path, step)
        return step.job.output_path

    def _read_dataset(self, dataset: PaperDataset) -> Dataset:
        if dataset not in self.datasets:
            source = self._config.sources[dataset.name]
            self.datasets[dataset] = read_dataset(source, DatasetConfig(dataset.name, dataset.variant))
            for note in self.datasets[dataset].notes:
                logger.info(f"Note: {note}")
        return self.datasets[dataset]

    def _list_splits(self, dataset: PaperDataset) -> list[int | None]:
        available_splits = self._read_dataset(dataset).splits
        requested_count = self._config.split_count or DATASET_SPECS[dataset.name].paper_split_count
        if available_splits is None or requested_count is None:
            return [None]
        return list(range(1, min(requested_count, len(available_splits)) + 1))

    def _add_store(self, dataset: PaperDataset) -> Path:
        job = PrepareJob(
            dataset=DatasetConfig(dataset.name, dataset.variant),
            source=self._config.sources[dataset.name],
            output_path=self._config.output_directory.get_store_path(dataset),
        )
        image_count = len(self._read_dataset(dataset).subsets["train"].names)
        return self._add_step(Step(job, (), estimates.estimate_preparation_seconds(image_count)))

    def _find_shipped_model(self, dataset: PaperDataset, architecture: str) -> _PlannedModel | None:
        name = format_directory_name(dataset, architecture)
        reference = find_shipped_model(name)
        return _PlannedModel(reference, f"shipped-{name}", architecture, dataset) if reference else None

    def _can_reuse(self, shipped_model: _PlannedModel, recipe_fields: Mapping[str, Any]) -> bool:
        """Return whether reuse was requested, and the shipped model was trained with ``recipe_fields``."""
        if shipped_model.architecture not in self._config.reusable_models:
            return False
        settings = locate_model(shipped_model.reference).read_settings()
        if settings is None:
            return False
        return all(getattr(settings.recipe, name) == value for name, value in recipe_fields.items())

    def _add_source_models(
        self, dataset: PaperDataset, architecture: str, split: int | None, seed: int
    ) -> list[_PlannedModel | None]:
        """Add the models whose weights a training starts from."""
        if dataset in _FINE_TUNING_SOURCES:
            source_dataset, source_split, source_architectures = _FINE_TUNING_SOURCES[dataset], None, [architecture]
        else:
            source_dataset, source_split = dataset, split
            source_architectures = list(ARCHITECTURES[architecture].source_models)
        return [
            self._add_model(source_dataset, name, source_split, self._config.overrides.select_source_seed(name, seed))
            for name in source_architectures
        ]

    def _add_model(
        self, dataset: PaperDataset, architecture: str, split: int | None, seed: int
    ) -> _PlannedModel | None:
        """Add a training unless a shipped model replaces it. Return None if neither is possible."""
        config = self._config
        shipped_model = self._find_shipped_model(dataset, architecture)
        if dataset.name not in config.sources:
            return shipped_model
        optional_source_models = self._add_source_models(dataset, architecture, split, seed)
        source_models = [model for model in optional_source_models if model]
        if len(source_models) < len(optional_source_models):
            return None
        source_runs = [path for model in source_models for path in model.dependencies]
        is_fine_tuned = dataset in _FINE_TUNING_SOURCES
        recipe_fields = config.overrides.get_fields(architecture, is_fine_tuned) | {"seed": seed}
        if shipped_model and not source_runs and self._can_reuse(shipped_model, recipe_fields):
            return shipped_model

        first_seed = config.overrides.get_seeds(architecture, is_fine_tuned)[0]
        job = TrainJob(
            model=architecture,
            store_path=self._add_store(dataset),
            output_path=config.output_directory.find_run_path(dataset, architecture, split, seed, first_seed),
            engine=config.training_engine,
            overrides=recipe_fields,
            weights=tuple(model.reference for model in source_models),
            split=split,
        )
        recipe = Recipe.from_model(architecture, is_fine_tuned, preset=None, **recipe_fields)
        seconds = estimates.estimate_training_seconds(recipe, job.engine, job.engine in config.gpu_engines)
        run_path = self._add_step(Step(job, (job.store_path, *source_runs), seconds))
        return _PlannedModel(str(run_path), run_path.name, architecture, dataset, (run_path,))

    def _estimate_image_count(self, model: _PlannedModel, tested_on: PaperDataset) -> int:
        dataset = self._read_dataset(tested_on)
        image_count = sum(len(image_set.names) for image_set in dataset.subsets.values())
        if not DATASET_SPECS[tested_on.name].has_tracklets and "train" in dataset.subsets:
            image_count -= len(dataset.subsets["train"].names)
        if model.trained_on == tested_on and dataset.splits is not None:  # Only the model's own split is extracted.
            return image_count * dataset.splits.shape[1] // len(np.unique(dataset.splits))
        return image_count

    def _add_extraction(self, model: _PlannedModel, tested_on: PaperDataset) -> ExtractJob:
        config = self._config
        other_dataset = None if model.trained_on == tested_on else tested_on
        job = ExtractJob(
            model=model.reference,
            source=config.sources[tested_on.name],
            output_path=config.output_directory.get_features_path(model.name, other_dataset, config.extraction_engine),
            engine=config.extraction_engine,
            dataset_name=tested_on.name,
            variant=tested_on.variant,
            overwrite=True,  # The job runs only if the file is missing, or is from earlier weights.
        )
        image_count = self._estimate_image_count(model, tested_on)
        uses_gpu = job.engine in config.gpu_engines
        seconds = estimates.estimate_extraction_seconds(model.architecture, image_count, job.engine, uses_gpu)
        self._add_step(Step(job, model.dependencies, seconds))
        return job
