"""Line charts, and the encoding of figures as files. matplotlib is imported on use, and needs no display."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mscan.tools.pages.rendering import encode_data_url
from mscan.tools.tables import escape_unprintable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which readers with a colour vision deficiency can distinguish.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_LINE_STYLES = ("-", "--", ":", "-.")  # one for each pass through COLOURS
_MAX_MARKED_POINT_COUNT = 10
_RING_STYLE: dict[str, Any] = {
    "gid": "paper",
    "linestyle": "",
    "marker": "o",
    "markersize": 7,
    "markeredgewidth": 1.4,
    "fillstyle": "none",
    "clip_on": False,
}

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # A file name may contain dollar signs.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "grid.color": "#d8dee4",
    "svg.hashsalt": "mscan",  # Element ids are random without it.
    "svg.fonttype": "none",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "pdf.fonttype": 42,  # TrueType: publishers reject the default Type 3 fonts.
    "savefig.dpi": 300,
}
_METADATA_WITHOUT_DATE: dict[str, dict[str, None]] = {
    "svg": dict.fromkeys(["Date", "Creator", "Format", "Type"]),
    "pdf": {"CreationDate": None},
    "png": {},
}


@dataclass(frozen=True)
class Series:
    label: str
    points: Mapping[int, float]
    paper_points: Mapping[int, float] = field(default_factory=dict)  # drawn as rings
    paper_label: str = "paper"


@dataclass(frozen=True)
class LineChart:
    title: str
    x_label: str
    series_list: Sequence[Series]
    y_max: float | None = None
    y_min: float = 0


@contextmanager
def use_style() -> Iterator[None]:
    """Apply mscan's style in place of the user's matplotlibrc. Both drawing and encoding read it."""
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE]):
        yield


def draw_line_chart(title: str, x_label: str, series_list: Sequence[Series], y_max: float | None = None) -> Figure:
    """Draw one chart whose y axis starts at 0."""
    return draw_line_charts([LineChart(title, x_label, series_list, y_max)])


def draw_line_charts(charts: Sequence[LineChart]) -> Figure:
    """Draw charts side by side, each with its legend below it."""
    from matplotlib.figure import Figure

    legend_row_count = max(sum(2 if series.paper_points else 1 for series in chart.series_list) for chart in charts)
    with use_style():
        figure = Figure(figsize=(5 * len(charts), 3.1 + 0.19 * legend_row_count), layout="constrained")
        for axes, chart in zip(figure.subplots(1, len(charts), squeeze=False)[0], charts, strict=True):
            _plot_chart(axes, chart)
    return figure


def _plot_chart(axes: Axes, chart: LineChart) -> None:
    from matplotlib.ticker import MaxNLocator
    from matplotlib.transforms import offset_copy

    handles = []
    for index, series in enumerate(chart.series_list):
        cycle_count, colour_index = divmod(index, len(COLOURS))
        colour = COLOURS[colour_index]
        points = {x: y for x, y in sorted(series.points.items()) if math.isfinite(y)}
        handles += axes.plot(
            list(points),
            list(points.values()),
            label=escape_unprintable(series.label),
            color=colour,
            linestyle=_LINE_STYLES[cycle_count % len(_LINE_STYLES)],
            linewidth=1.3,
            marker="." if len(points) < _MAX_MARKED_POINT_COUNT else "",
            clip_on=not points,  # A line at y_max stays whole. An empty unclipped line would break the layout.
        )
        if rings := series.paper_points:
            handles += axes.plot(
                list(rings), list(rings.values()), label=series.paper_label, color=colour, **_RING_STYLE
            )
    axes.set_title(chart.title, fontweight="bold", fontsize="medium")
    axes.set_xlabel(chart.x_label)
    axes.set_xlim(left=0)
    axes.set_ylim(chart.y_min, chart.y_max)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=7, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(axis="y")
    below_x_label = offset_copy(axes.transAxes, axes.get_figure(root=True), y=-30, units="points")
    legend = axes.legend(handles=handles, loc="upper left", frameon=False, borderaxespad=0)
    legend.set_bbox_to_anchor((0, 0), below_x_label)


def encode_figure(figure: Figure, image_format: str) -> bytes:
    """Return the content of a "pdf", "png" or "svg" file. Equal figures give equal bytes."""
    buffer = io.BytesIO()
    with use_style(), warnings.catch_warnings():
        if image_format == "svg":  # The viewer's fonts render its text.
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(buffer, format=image_format, metadata=_METADATA_WITHOUT_DATE[image_format])
    return buffer.getvalue()


def encode_chart_url(chart: LineChart) -> str:
    """Return an SVG data URL. In an ``img`` element, an SVG can run no script and load no resource."""
    return encode_data_url(encode_figure(draw_line_charts([chart]), "svg"), "image/svg+xml")
