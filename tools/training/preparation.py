"""The job of ``mscan prepare``: it converts a dataset's training images into a store."""

from dataclasses import dataclass
from pathlib import Path

from mscan.data_prep.datasets import read_dataset
from mscan.data_prep.preparation import write_store
from mscan.data_prep.specs import DatasetConfig
from mscan.data_prep.store import Store, is_store, open_store
from mscan.tools.progress import Progress, logger


def _describe_store(store: Store, image_count: int) -> str:
    variant = store.dataset_config.variant
    clauses = [f"{image_count:,} {variant} images" if variant else f"{image_count:,} images"]
    labels = (
        f"{store.info.class_count:,} training identities and {store.info.validation_image_count:,} validation images"
    )
    clauses.append(f"{store.split_count} splits, the first with {labels}" if store.split_count else labels)
    if store.holdout_image_count:
        clauses.append(
            f"{store.holdout_identity_count:,} held-out identities with {store.holdout_image_count:,} images"
        )
    return "; ".join(clauses)


@dataclass(frozen=True, kw_only=True)
class PrepareJob:
    dataset: DatasetConfig
    source: Path
    output_path: Path
    store_format: str = "lmdb"
    holdout_identity_count: int = 0
    overwrite: bool = False

    def is_done(self) -> bool:
        return is_store(self.output_path)

    def run(self) -> None:
        dataset = read_dataset(self.source, self.dataset)
        image_count = len(dataset.get_training_images().names)
        with Progress("prepare", image_count) as progress:
            write_store(
                dataset,
                self.output_path,
                store_format=self.store_format,
                overwrite=self.overwrite,
                inputs=[self.source],
                holdout_identity_count=self.holdout_identity_count,
                on_progress=progress.advance,
            )
        for note in dataset.notes:
            logger.info(f"Note: {note}")
        logger.info(f"Wrote {self.output_path}: {_describe_store(open_store(self.output_path), image_count)}.")
