"""CMC curves of features files, with the paper's scores for the same architecture and datasets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mscan.tools.evaluation.features_file import FeaturesAttributes, FeaturesFile
from mscan.tools.evaluation.labels import QUERY_MODE_LABELS, RANKS
from mscan.tools.evaluation.paper import PaperDataset, find_paper_cmc
from mscan.tools.evaluation.protocols import evaluate_file
from mscan.tools.evaluation.scores import Scores
from mscan.tools.pages.charts import LineChart, Series, draw_line_charts

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class ScoredFile:
    label: str
    attributes: FeaturesAttributes
    scores_by_mode: dict[str, Scores]


def label_paths(paths: Sequence[Path]) -> list[str]:
    """Return the shortest trailing components that distinguish the paths, so that a page reveals no more of them."""
    for component_count in range(1, max((len(path.parts) for path in paths), default=0) + 1):
        labels = [str(Path(*path.parts[-component_count:])) for path in paths]
        if len(set(labels)) == len(set(paths)):
            return labels
    return [str(path) for path in paths]


def score_files(paths: Sequence[Path]) -> list[ScoredFile]:
    """Score each features file with Euclidean distances."""
    scored_files = []
    for path, label in zip(paths, label_paths(paths), strict=True):
        with FeaturesFile(path) as file:
            scored_files.append(ScoredFile(label, file.attributes, evaluate_file(file)))
    return scored_files


def _build_series(scored_file: ScoredFile) -> dict[str, Series]:
    attributes = scored_file.attributes
    tested_on = PaperDataset(attributes.protocol, attributes.dataset_variant or None)
    model = attributes.locate_model()
    settings = model.read_settings() if model else None
    trained_on = PaperDataset(settings.dataset.name, settings.dataset.variant) if settings else tested_on
    # Another program's features are shown beside the paper's best model.
    architecture = "fusion" if attributes.architecture is None else attributes.architecture
    return {
        query_mode: Series(
            scored_file.label,
            dict(enumerate((100 * scores.cmc[: max(RANKS)]).tolist(), 1)),
            find_paper_cmc(architecture, trained_on, tested_on, query_mode),
            f"the paper's {architecture} model, on the official dataset",
        )
        for query_mode, scores in scored_file.scores_by_mode.items()
    }


def build_cmc_charts(scored_files: Sequence[ScoredFile]) -> list[LineChart]:
    """Return a chart for each query mode that some file has. All have the same y range, which ends at 100."""
    series_by_file = [_build_series(scored_file) for scored_file in scored_files]
    min_score = min(
        min([*series.points.values(), *series.paper_points.values()])
        for series_by_mode in series_by_file
        for series in series_by_mode.values()
    )
    y_min = max(0, 10 * math.floor((min_score - 1) / 10))
    charts = []
    for query_mode, label in QUERY_MODE_LABELS.items():
        if series_list := [by_mode[query_mode] for by_mode in series_by_file if query_mode in by_mode]:
            charts.append(LineChart(f"CMC, {label}, %", "rank", series_list, y_max=100, y_min=y_min))
    return charts


def draw_cmc_figure(paths: Sequence[Path]) -> Figure:
    """Draw the CMC curves of features files, with one panel for each query mode."""
    return draw_line_charts(build_cmc_charts(score_files(paths)))
