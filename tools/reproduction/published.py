"""The shipped models' published scores: ``scores.json`` in each model's directory."""

from pathlib import Path

import msgspec

from mscan.data_prep.json_files import read_json, write_json
from mscan.tools.runs import models

SCORES_FILE = "scores.json"

type Percentages = dict[str, int | float]  # by score key, as in the JSON of `mscan evaluate`


class ViperScores(msgspec.Struct):
    """Cross-dataset scores: the mean over all splits of VIPeR."""

    features_by: str
    notes: str
    single_query: Percentages
    swapped_views: Percentages


class PublishedScores(msgspec.Struct, omit_defaults=True, kw_only=True):
    """Scores on the model's own dataset and, optionally, on VIPeR. Field names are the file's keys."""

    model_sha256: str
    features_by: str
    notes: str
    single_query: Percentages
    multi_query: Percentages | None = None
    swapped_views: Percentages | None = None
    mean_gallery_thetas: list[list[float]]
    viper: ViperScores | None = None


def find_shipped_model(name: str) -> str | None:
    """Return a reference to the shipped model ``name``, or None if there is none."""
    if name not in models.list_shipped_models():
        return None
    # A path of that name in the working directory would take precedence over the shipped model.
    return str(models.SHIPPED_DIRECTORY / name) if Path(name).exists() else name


def read_published_scores(model_directory: Path) -> PublishedScores:
    return read_json(model_directory / SCORES_FILE, PublishedScores)


def write_published_scores(model_directory: Path, scores: PublishedScores) -> None:
    write_json(model_directory / SCORES_FILE, msgspec.to_builtins(scores))
