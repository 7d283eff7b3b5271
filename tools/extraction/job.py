"""The job of ``mscan extract``: it computes the features of a dataset's images and writes a features file."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mscan.data_prep import files
from mscan.data_prep.dataset import Dataset, ImageSet, compute_names_digest
from mscan.data_prep.errors import MscanError
from mscan.tools.engines.choice import Engine
from mscan.tools.engines.embedding import Embedder, create_embedder, embed_images
from mscan.tools.evaluation.features_file import (
    FeaturesAttributes,
    FeaturesWriter,
    create_features_file,
    read_attributes,
)
from mscan.tools.extraction import selection
from mscan.tools.extraction.journal import Journal
from mscan.tools.extraction.tracklets import pool_tracklets
from mscan.tools.nets.deploy import DeployNet
from mscan.tools.progress import Progress, logger
from mscan.tools.runs.models import Model, load_model, locate_model

_COPY_ROW_COUNT = 16_384


@dataclass(frozen=True, kw_only=True)
class ExtractJob:
    model: str  # a path, or a shipped model's name
    source: Path
    output_path: Path
    engine: Engine = field(default_factory=Engine)
    dataset_name: str | None = None  # by default, detected from the layout
    variant: str | None = None  # These three default to the model's own, on the dataset that it was trained on.
    seed: int | None = None
    split: int | None = None
    with_train: bool = False
    pooling: str = "mean"
    batch_size: int | None = None
    overwrite: bool = False

    def is_done(self) -> bool:
        """Return whether the output exists and was computed with the model's current weights."""
        if not self.output_path.is_file():
            return False
        try:
            location = locate_model(self.model)
        except MscanError:  # The model has not been trained yet.
            return False
        return read_attributes(self.output_path).is_made_by(location.compute_sha256())

    def run(self) -> None:
        """Write the features file, resuming an interrupted run of the same job."""
        files.check_output_path(self.output_path, self.overwrite)
        model = load_model(self.model)
        dataset = self._read_dataset(model)
        attributes = self._build_attributes(model, dataset)
        # One row for each image or tracklet of each subset, in order.
        names = [name for subset in dataset.subsets.values() for name in subset.names]
        row_lengths = np.concatenate([subset.get_row_lengths() for subset in dataset.subsets.values()])
        journal_key = _compute_journal_key(attributes, names, row_lengths)
        inputs = [self.source, model.weights_path]
        # The journal is opened under the output's lock, and outlives the rename in case that fails.
        with ExitStack() as stack, files.create_output(self.output_path, self.overwrite, inputs) as temporary_path:
            with closing(create_embedder(model.deploy_net, self.engine, self.batch_size)) as embedder:
                journal = stack.enter_context(Journal(self.output_path, journal_key, embedder.row_length))
                self._fill_journal(journal, embedder, dataset, names, row_lengths)
            with create_features_file(temporary_path, attributes) as writer:
                _write_dataset(writer, dataset, journal, model.deploy_net)
        for note in dataset.notes:
            logger.info(f"Note: {note}")
        counts = ", ".join(f"{len(subset.pids):,} {name}" for name, subset in dataset.subsets.items())
        feature_length = model.deploy_net.split_rows(np.empty((0, embedder.row_length)))[0].shape[1]
        logger.info(f"Wrote {self.output_path}: {counts} rows of {feature_length} features ({dataset.config.name}).")

    def _read_dataset(self, model: Model) -> Dataset:
        """Return the source's dataset, reduced to the subsets and the split to extract."""
        dataset = selection.read_source(self.source, self.dataset_name, self.variant, self.seed, model.settings)
        split = self.split
        if model.settings:
            split = selection.select_test_split(dataset, model.settings, split, self.source)
        if split is not None:
            dataset = dataset.select_split(split)
        if self.with_train and "train" not in dataset.subsets:
            raise MscanError(f"{self.source} has no training images for --with-train")
        if self.with_train or dataset.config.spec.has_tracklets:
            return dataset
        return replace(dataset, subsets={name: subset for name, subset in dataset.subsets.items() if name != "train"})

    def _build_attributes(self, model: Model, dataset: Dataset) -> FeaturesAttributes:
        return FeaturesAttributes(
            protocol=dataset.config.name,
            dataset_variant=dataset.config.variant,
            dataset_seed=str(dataset.config.seed),
            source=str(self.source.absolute()),
            notes="; ".join(dataset.notes),
            model=model.name,
            architecture=model.architecture_name,
            model_sha256=model.sha256,
            engine=self.engine.name,
            precision=self.engine.precision,
            pooling=self.pooling,
        )

    def _fill_journal(
        self, journal: Journal, embedder: Embedder, dataset: Dataset, names: list[str], row_lengths: np.ndarray
    ) -> None:
        """Append the rows that the journal lacks. Start again if an image has changed since its row was written."""
        completed_count = int(row_lengths[: journal.row_count].sum())
        if any(dataset.source.get_change_time(name) > journal.modification_time for name in names[:completed_count]):
            journal.truncate_rows(0)
            completed_count = 0
        if completed_count:
            logger.info(f"Resuming at image {completed_count + 1:,} of {len(names):,}.")
        with (
            closing(embed_images(embedder, dataset.source.load_image, names[completed_count:])) as batches,
            Progress("extract", len(names), completed_count) as progress,
        ):
            for rows in pool_tracklets(batches, row_lengths[journal.row_count :], self.pooling):
                progress.advance(int(row_lengths[journal.row_count : journal.row_count + len(rows)].sum()))
                journal.append_rows(rows)


def _compute_journal_key(attributes: FeaturesAttributes, names: list[str], row_lengths: np.ndarray) -> str:
    """Return a digest of everything that determines the rows. The model is identified by its SHA-256 alone."""
    description = f"{replace(attributes, model=None)!r} {compute_names_digest(names)}"
    return hashlib.sha256(description.encode() + row_lengths.tobytes()).hexdigest()


def _read_batches(
    journal: Journal, start_index: int, subset: ImageSet, net: DeployNet
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yield the features and thetas of ``subset``. A tracklet has no theta."""
    end_index = start_index + len(subset.pids)
    for index in range(start_index, end_index, _COPY_ROW_COUNT):
        features, thetas = net.split_rows(journal.read_rows(index, min(_COPY_ROW_COUNT, end_index - index)))
        yield features, thetas if subset.lengths is None else None


def _write_dataset(writer: FeaturesWriter, dataset: Dataset, journal: Journal, net: DeployNet) -> None:
    start_index = 0
    for name, subset in dataset.subsets.items():
        batches = _read_batches(journal, start_index, subset, net)
        writer.add_group(name, subset.pids, subset.cameras, subset.get_row_names(), batches)
        start_index += len(subset.pids)
    if dataset.query_indices is not None:
        writer.copy_rows("gallery", "query", dataset.query_indices)
    if dataset.splits is not None:
        writer.add_splits(dataset.splits)
