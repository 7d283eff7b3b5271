"""Publish in models/ the run that produced a features file, with its scores. For a features file of VIPeR, add its
cross-dataset scores to the shipped model that produced it. The features must be real Caffe's."""

import argparse
import shutil
import statistics
from pathlib import Path

import msgspec

from mscan.data_prep.errors import MscanError
from mscan.data_prep.files import write_atomically, write_bytes
from mscan.data_prep.specs import DatasetConfig
from mscan.tools.evaluation.features_file import FeaturesAttributes, FeaturesFile
from mscan.tools.evaluation.paper import PaperDataset
from mscan.tools.evaluation.protocols import evaluate_file
from mscan.tools.exit_status import exit_on_error
from mscan.tools.pages.charts import Series, draw_line_chart, encode_figure
from mscan.tools.reproduction.output_directory import format_directory_name
from mscan.tools.reproduction.published import (
    SCORES_FILE,
    Percentages,
    PublishedScores,
    ViperScores,
    read_published_scores,
    write_published_scores,
)
from mscan.tools.reproduction.table_specs import MARKET1501, VIPER
from mscan.tools.runs import models
from mscan.tools.runs.directory import RunDirectory
from mscan.tools.runs.log import TrainingLog

_REFERENCE_ENGINE = "caffe"
_LOSS_WINDOW_ITERATIONS = 100
_CURVE_MODELS = ("body", "fusion", "part")


def compact_log(log: TrainingLog) -> str:
    """Return a log in Caffe's format with the mean loss of each hundred iterations, and every validation accuracy."""
    losses_by_window_end: dict[int, list[float]] = {}
    for iteration, loss in log.loss.items():
        window_end = min(iteration + -iteration % _LOSS_WINDOW_ITERATIONS, log.iteration)
        losses_by_window_end.setdefault(window_end, []).append(loss)
    entries = []
    for iteration, losses in losses_by_window_end.items():
        entries.append((iteration, f"Iteration {iteration}, loss = {statistics.fmean(losses):.4f}\n"))
    for iteration, accuracy in log.accuracy.items():
        text = f"Iteration {iteration}, Testing net\n    Test net output #0: accuracy = {accuracy:.4f}\n"
        entries.append((iteration, text))
    return "".join(text for _, text in sorted(entries))


def _compute_percentages(file: FeaturesFile) -> dict[str, Percentages]:
    percentages_by_mode = {query_mode: scores.to_percentages() for query_mode, scores in evaluate_file(file).items()}
    for percentages in percentages_by_mode.values():
        del percentages["cmc"]
    return percentages_by_mode


def _find_shipped_directory(attributes: FeaturesAttributes) -> Path | None:
    """Return the directory of the shipped model that has the weights behind ``attributes``."""
    for name in models.list_shipped_models():
        directory = models.SHIPPED_DIRECTORY / name
        if attributes.is_made_by(models.locate_model(directory).compute_sha256()):
            return directory
    return None


def _ship_viper_scores(file: FeaturesFile) -> Path:
    attributes = file.attributes
    directory = _find_shipped_directory(attributes)
    if directory is None:
        raise MscanError(f"{file.path} is not from a shipped model; first ship that model's Market-1501 features")
    splits = file.read_splits()
    if attributes.dataset_seed != str(DatasetConfig.seed) or splits is None or len(splits) == 1:
        raise MscanError(f"{file.path} does not have the splits that `mscan verify` uses; omit --split and --seed")
    viper_scores = ViperScores(_REFERENCE_ENGINE, attributes.notes or "", **_compute_percentages(file))
    write_published_scores(directory, msgspec.structs.replace(read_published_scores(directory), viper=viper_scores))
    return directory


def _copy_run(run: RunDirectory, scores: PublishedScores, directory: Path) -> None:
    with write_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        for path in (run.weights_path, run.deploy_path, run.solver_path, run.settings_path):
            shutil.copyfile(path, temporary_directory / path.name)
        RunDirectory(temporary_directory).log_path.write_text(compact_log(run.read_log()), encoding="utf-8")
        write_published_scores(temporary_directory, scores)


def _ship_model(file: FeaturesFile, name: str | None) -> Path:
    attributes = file.attributes
    location = attributes.locate_model()
    settings = location.read_settings() if location else None
    if location is None or settings is None or location.weights_path != location.run.weights_path:
        raise MscanError(f"{file.path}: attribute model={attributes.model} is not a finished run with those weights")
    if attributes.protocol != settings.dataset.name:
        raise MscanError(f"{file.path} has features of {attributes.protocol}; expected {settings.dataset.name}")
    trained_on = PaperDataset(settings.dataset.name, settings.dataset.variant)
    directory = models.SHIPPED_DIRECTORY / (name or format_directory_name(trained_on, settings.recipe.model))
    # Users' features files record the hash of the shipped weights, so those never change.
    if directory.exists() and _find_shipped_directory(attributes) != directory:
        raise MscanError(f"{directory} exists with other weights; pass another --name, or delete it first")

    thetas = file.read_thetas("gallery")
    scores = PublishedScores(
        model_sha256=location.compute_sha256(),
        features_by=_REFERENCE_ENGINE,
        notes=attributes.notes or "",
        mean_gallery_thetas=[] if thetas is None else thetas.mean(0, float).round(3).tolist(),
        viper=read_published_scores(directory).viper if (directory / SCORES_FILE).exists() else None,
        **_compute_percentages(file),
    )
    if directory.exists():
        write_published_scores(directory, scores)
    else:
        _copy_run(location.run, scores, directory)
    return directory


def ship_features(features_path: Path, name: str | None = None) -> Path:
    """Publish the model or the VIPeR scores of ``features_path``, and return the shipped model's directory.

    ``name`` is the directory's name; the default is such as "market1501-body".
    """
    with FeaturesFile(features_path) as file:
        if file.attributes.engine != _REFERENCE_ENGINE:
            raise MscanError(
                f"{features_path}: attribute engine={file.attributes.engine}; expected {_REFERENCE_ENGINE}"
            )
        if file.attributes.protocol == VIPER.name:
            return _ship_viper_scores(file)
        return _ship_model(file, name)


def render_loss_curves() -> bytes:
    """Return the training loss of Table 2's shipped models, as SVG."""
    names = [format_directory_name(MARKET1501, model) for model in _CURVE_MODELS]
    series = [Series(name, RunDirectory(models.SHIPPED_DIRECTORY / name).read_log().loss) for name in names]
    return encode_figure(draw_line_chart("Training loss", "iteration", series), "svg")


def _parse_name(text: str) -> str:
    if Path(text).name != text or text.startswith("."):
        raise argparse.ArgumentTypeError(f"{text!r} is not a directory name")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mscan.tools.reproduction.ship", description=__doc__)
    parser.add_argument("features_path", metavar="FEATURES.h5", type=Path)
    parser.add_argument("--name", type=_parse_name, help="the directory in models/ (default: DATASET-MODEL)")
    args = parser.parse_args()
    with exit_on_error():
        print(ship_features(args.features_path, args.name))
        write_bytes(models.SHIPPED_DIRECTORY.parent / "docs/curves.svg", render_loss_curves())


if __name__ == "__main__":
    main()
