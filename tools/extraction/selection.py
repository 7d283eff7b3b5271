"""Decides which dataset a source is, and which of its splits a model may be tested on."""

from pathlib import Path

from mscan.data_prep.dataset import Dataset
from mscan.data_prep.datasets import detect_dataset_name, read_dataset
from mscan.data_prep.errors import MscanError
from mscan.data_prep.specs import DATASET_SPECS, DatasetConfig
from mscan.tools.runs.settings import Settings

# A user's own dataset can be laid out like these, so the detected name may be wrong for it.
_AMBIGUOUS_LAYOUTS = ("images", "market1501")


def read_source(
    source: Path, name: str | None, variant: str | None, seed: int | None, settings: Settings | None
) -> Dataset:
    """Read ``source``. ``name``, ``variant`` and ``seed`` default to the training's if it is the same dataset."""
    trained_on = settings.dataset if settings else None

    def read_as(name: str) -> Dataset:
        default = trained_on if trained_on and trained_on.name == name else DatasetConfig(name)
        config = DatasetConfig(name, variant or default.variant, default.seed if seed is None else seed)
        return read_dataset(source, config)

    if name:
        return read_as(name)
    detected_name = detect_dataset_name(source)
    if trained_on is None:
        return read_as(detected_name)
    if DATASET_SPECS[detected_name].image_collection == trained_on.spec.image_collection:
        return read_as(trained_on.name)  # CUHK03's two protocols have the same layout.
    if trained_on.spec.is_user_defined and detected_name in _AMBIGUOUS_LAYOUTS:
        try:
            user_dataset = read_as(trained_on.name)
        except MscanError:  # So it is not the directory that the model was trained on.
            return read_as(detected_name)
        if user_dataset.config.listing == trained_on.listing:
            return user_dataset
    return read_as(detected_name)


def _check_unseen_identities(dataset: Dataset, settings: Settings, source: Path) -> None:
    """A random split depends on the directory's contents, which may have changed since the store was prepared."""
    query_names = {str(dataset.get_identity_name(pid)) for pid in dataset.subsets["query"].pids.tolist()}
    if seen_names := query_names.intersection(settings.people):
        raise MscanError(
            f"the random split of {source} has the test identity {min(seen_names)}, which the model was trained on;"
            " put new identities in query/ and gallery/, or prepare and train again"
        )


def select_test_split(dataset: Dataset, settings: Settings, requested_split: int | None, source: Path) -> int | None:
    """Return the split to extract. Raise ``MscanError`` if it would contain the model's training identities."""
    config, trained_on = dataset.config, settings.dataset
    if (config.name, config.listing) == (trained_on.name, trained_on.listing):
        depends_on_seed = config.spec.has_seeded_splits or dataset.has_random_split
        has_other_seed = depends_on_seed and config.seed != trained_on.seed
        if has_other_seed or requested_split not in (None, settings.split):
            raise MscanError(
                f"the model was trained on test identities of the other splits of {source}; omit --split and --seed"
            )
        return settings.split
    if config.name != trained_on.name and config.spec.image_collection == trained_on.spec.image_collection:
        raise MscanError(f"the model was trained on {trained_on.name}, which includes test identities of {config.name}")
    if dataset.has_random_split:
        _check_unseen_identities(dataset, settings, source)
    return requested_split
