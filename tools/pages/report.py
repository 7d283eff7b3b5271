"""The page that ``mscan report`` writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mscan.data_prep.errors import MscanError
from mscan.prototxt.recipe import INPUT_HEIGHT, INPUT_WIDTH
from mscan.tools.evaluation.features_file import FeaturesFile
from mscan.tools.evaluation.summary import Table, build_score_table, describe_unmatched_queries, summarise_file
from mscan.tools.pages import parts
from mscan.tools.pages.charts import LineChart, Series, encode_chart_url
from mscan.tools.pages.cmc import build_cmc_charts, label_paths, score_files
from mscan.tools.pages.images import encode_image_url
from mscan.tools.pages.ranked_lists import build_ranked_lists
from mscan.tools.pages.rendering import render_page
from mscan.tools.runs.directory import RunDirectory
from mscan.tools.runs.log import TrainingLog, is_training_log, read_log
from mscan.tools.runs.models import resolve_reference
from mscan.tools.search.origin import ImageOrigin

type _Section = dict[str, Any]  # the variables of one section of templates/report.html

_RUN_HEADER = ["run", "model", "dataset layout", "iterations", "batch", "rate", "engine", "seed"]
_INSET_STEP = 2  # pixels
_PART_LABELS = "lower (blue)", "middle (orange)", "upper (green)"


def render_report(inputs: Sequence[str | Path], source: Path | None = None, image_names: Sequence[str] = ()) -> bytes:
    """Render one HTML page about runs and features files.

    Args:
        inputs: Runs, training logs, shipped models' names and features files. A features file adds its run.
        source: The dataset of the first features file, if it is no longer where that file records it.
        image_names: The images of the first features file whose parts are shown. By default, six of its gallery.
    """
    run_paths, features_paths, labelled_paths, notes = [], [], [], []
    for path in map(resolve_reference, inputs):
        if path.is_dir():
            if not RunDirectory(path).settings_path.is_file():
                raise MscanError(f"{path} is not a run directory: it has no {RunDirectory(path).settings_path.name}")
            run_paths.append(path.resolve())
            continue
        if is_training_log(path):
            run_paths.append(path.resolve())
            continue
        features_paths.append(path)
        with FeaturesFile(path) as file:
            if "query" in file:
                labelled_paths.append(path)
        if file.attributes.notes:
            notes.append(file.attributes.notes)
        if (model := file.attributes.locate_model()) and model.run.is_run():
            run_paths.append(model.run.path.resolve())
    if image_names and not features_paths:
        raise MscanError("--images selects images of a features file, but the inputs contain none")

    scores_section = _build_scores_section(labelled_paths) if labelled_paths else None
    training_section = _build_training_section(list(dict.fromkeys(run_paths))) if run_paths else None
    parts_section, ranked_lists = None, {}
    if features_paths:
        with FeaturesFile(features_paths[0]) as file:
            origin = ImageOrigin.from_attributes(file.attributes, source)
            if image_names or parts.has_parts(file):
                parts_section = _build_parts_section(file, origin, image_names)
            ranked_lists = build_ranked_lists(file, origin)
    return render_page(
        "report.html",
        notes=list(dict.fromkeys(notes)),
        scores=scores_section,
        training=training_section,
        parts=parts_section,
        ranked_lists=ranked_lists,
    )


def _encode_charts(charts: Sequence[LineChart]) -> dict[str, str]:
    return {chart.title: encode_chart_url(chart) for chart in charts}


def _build_scores_section(paths: Sequence[Path]) -> _Section:
    scored_files = score_files(paths)
    tables = []
    for scored_file in scored_files:
        table = build_score_table([(scored_file.label, summarise_file(scored_file.scores_by_mode))])
        table.header[0] = scored_file.label
        tables.append((table, describe_unmatched_queries(scored_file.scores_by_mode)))
    return {"tables": tables, "charts": _encode_charts(build_cmc_charts(scored_files))}


def _describe_run(run: RunDirectory, log: TrainingLog) -> list[str]:
    settings = run.read_settings()
    recipe = settings.recipe
    iterations = f"{recipe.iterations:,}" if run.is_finished() else f"{log.iteration:,} of {recipe.iterations:,}"
    return [
        recipe.model,
        settings.dataset.name,
        iterations,
        str(recipe.batch_size),
        f"{recipe.rate:g}",
        settings.describe_engines(),
        str(recipe.seed),
    ]


def _build_training_section(run_paths: Sequence[Path]) -> _Section:
    rows, losses, accuracies, holdout_rank1s, holdout_maps = [], [], [], [], []
    for label, path in zip(label_paths(run_paths), run_paths, strict=True):
        if path.is_dir():
            log = RunDirectory(path).read_log()
            rows.append([label, *_describe_run(RunDirectory(path), log)])
        else:  # the log of a bare `caffe train`
            log = read_log(path)
            rows.append([label, "", "", f"{log.iteration:,}", "", "", "", ""])
        losses.append(Series(label, log.loss))
        accuracies.append(Series(label, {iteration: 100 * value for iteration, value in log.accuracy.items()}))
        holdout_rank1s.append(Series(label, log.holdout_rank1))
        holdout_maps.append(Series(label, log.holdout_map))
    charts = [LineChart("Training loss", "iteration", losses)]
    for title, series_list in (
        ("Validation accuracy, %", accuracies),
        ("Rank-1 on held-out identities, %", holdout_rank1s),
        ("mAP on held-out identities, %", holdout_maps),
    ):
        if any(series.points for series in series_list):
            charts.append(LineChart(title, "iteration", series_list, y_max=100))
    return {"table": Table(_RUN_HEADER, rows, range(3)), "charts": _encode_charts(charts)}


def _build_parts_section(file: FeaturesFile, origin: ImageOrigin, image_names: Sequence[str]) -> _Section:
    samples = [
        (sample.name, encode_image_url(sample.image), parts.compute_outlines(sample.boxes, _INSET_STEP))
        for sample in parts.read_part_samples(file, origin, image_names)
    ]
    mean_thetas = file.read_array("gallery/thetas").mean(0, float)
    rows = [
        [label, *(f"{value:.2f}" for value in theta)] for label, theta in zip(_PART_LABELS, mean_thetas, strict=False)
    ]
    return {
        "samples": samples,
        "rigid_outlines": parts.compute_outlines(parts.RIGID_BOXES, _INSET_STEP),
        "width": INPUT_WIDTH,
        "height": INPUT_HEIGHT,
        "table": Table(["mean over the gallery", "s_x", "t_x", "s_y", "t_y"], rows, range(1)),
    }
