"""Rendering of Matplotlib plots as SVG, without pyplot state. User-supplied names stay plain text inside the image.

Margins are computed from the labels, because Matplotlib's layout engines would double the rendering time.
"""

import io
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from voting_mlflow.formatting import format_number
from voting_mlflow.report.labels import estimate_text_width, truncate_labels

PlotFunction = Callable[[Any], None]  # draws on a Matplotlib Axes

BLUE = "#2272b4"
GREY = "#9aa5b1"
_WIDTH_POINTS = 374
_FONT_POINTS = 8.5
_AXIS_LABEL_POINTS = 20  # the margin that an axis label requires
_MAX_ANNOTATED_HEATMAP_SIZE = 10
_MAX_BAR_COUNT = 15
_LEGEND_COLUMN_COUNT = 3
_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "figure.figsize": (_WIDTH_POINTS / 72, 266 / 72),
    "font.family": "sans-serif",
    "font.size": _FONT_POINTS,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "legend.fontsize": 7.5,
}


def preload_matplotlib() -> None:
    """Import Matplotlib in a background thread, so that the import overlaps with the search."""
    module_names = ("matplotlib.figure", "matplotlib.backends.backend_svg")
    threading.Thread(target=lambda: list(map(import_module, module_names))).start()


def render_svgs(plots: Mapping[str, PlotFunction]) -> dict[str, str]:
    """Draw each plot on a new figure, and return the SVG documents by name."""
    # Imported lazily, because this import takes longer than a command that draws no plot.
    import matplotlib
    from matplotlib.figure import Figure

    svgs = {}
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for name, draw_plot in plots.items():
            axes: Any = Figure().add_subplot()
            axes.locator_params(nbins=5)
            _set_margins(axes, left=44, bottom=38, right=22, top=8)
            draw_plot(axes)
            _position_axis_labels(axes)
            axes.figure.savefig(buffer := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
            svgs[name] = buffer.getvalue()
    return svgs


def get_palette() -> list[Any]:
    """Return 40 distinct colors, the most saturated first."""
    import matplotlib

    paired_colors = matplotlib.color_sequences["tab20"]
    return [*paired_colors[::2], *paired_colors[1::2], *matplotlib.color_sequences["tab20b"]]


def set_axis_labels(axes: Any, *, x: Sequence[Any] = (), y: Sequence[Any] = ()) -> None:
    """Label each axis with its parts joined by spaces, truncating the widest part to fit."""
    for axis, parts, length_points in ((axes.xaxis, x, _WIDTH_POINTS), (axes.yaxis, y, _get_height_points(axes))):
        texts = [str(part) for part in parts]
        widest_text = max(texts, key=estimate_text_width, default="")
        max_width = (
            (length_points - 16) / _FONT_POINTS
            - estimate_text_width(" ".join(texts))
            + estimate_text_width(widest_text)
        )
        axis.set_label_text(
            " ".join(truncate_labels([text], max_width)[0] if text is widest_text else text for text in texts)
        )


def add_legend(axes: Any, lines: Sequence[Any], names: Iterable[Any], location: str) -> None:
    """Add a legend at `location`, or above the axes if it is so long that it would hide the lines."""
    if len(lines) <= _LEGEND_COLUMN_COUNT:
        axes.legend(lines, truncate_labels(names, 12), loc=location, handlelength=1.2)
    else:
        add_top_legend(axes, lines, names)


def add_top_legend(axes: Any, lines: Sequence[Any], names: Iterable[Any]) -> None:
    """Add a legend above the axes, and increase the figure's height to fit it."""
    labels = truncate_labels(names, 12)
    legend_points = 12 * -(-len(lines) // _LEGEND_COLUMN_COUNT)
    set_figure_height(axes, _get_height_points(axes) + legend_points)
    _set_margins(axes, top=12 + legend_points)
    axes.figure.legend(lines, labels, loc="upper center", ncols=_LEGEND_COLUMN_COUNT, handlelength=1.2, columnspacing=1)


def set_figure_height(axes: Any, height_points: float) -> None:
    """Resize the figure, and reset its top and bottom margins."""
    axes.figure.set_figheight(height_points / 72)
    _set_margins(axes, bottom=38, top=8)


def set_row_labels(axes: Any, names: Iterable[Any], max_width: float = 17) -> None:
    """Label the y ticks from top to bottom, truncated to `max_width` ems."""
    labels = truncate_labels(names, max_width)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    _set_margins(axes, left=_AXIS_LABEL_POINTS + 8 + _FONT_POINTS * max(map(estimate_text_width, labels)))


def set_numeric_ticks(axes: Any, axis_name: str, formatter: Callable[[float], str] | None = None) -> None:
    """Label the ticks of the axis "x" or "y" without an offset or multiplier, and widen the margins to fit."""
    axis = getattr(axes, f"{axis_name}axis")
    low, high = sorted(axis.get_view_interval())
    ticks = [tick for tick in axis.get_major_locator()() if low <= tick <= high]
    labels = list(map(formatter, ticks)) if formatter else _format_ticks(ticks)
    label_points = _FONT_POINTS * max(map(estimate_text_width, labels), default=0)
    step = 1 + int(axis_name == "x" and len(ticks) * (label_points + 8) > axes.get_position().width * _WIDTH_POINTS)
    axis.set_ticks(ticks[::step], labels[::step])
    left_points = axes.get_position().x0 * _WIDTH_POINTS
    if axis_name == "y":
        _set_margins(axes, left=max(_AXIS_LABEL_POINTS + 8 + label_points, left_points))
    else:
        _set_margins(axes, left=max(label_points / 2, left_points), right=max(label_points / 2, 22))


def draw_bar_chart(axes: Any, values: Mapping[str, float], label_parts: Sequence[Any]) -> None:
    """Draw horizontal bars for the largest `values`, in descending order."""
    names = sorted(values, key=lambda name: -values[name])[:_MAX_BAR_COUNT]
    set_figure_height(axes, 60 + 14 * max(len(names), 3))
    axes.barh(range(len(names)), [values[name] for name in names], color=BLUE, height=0.65)
    set_row_labels(axes, names)
    set_numeric_ticks(axes, "x")
    set_axis_labels(axes, x=label_parts)


def draw_heatmap(axes: Any, matrix: np.ndarray, names: Sequence[Any], formatter: Callable[[float], str]) -> None:
    """Draw a square `matrix` annotated with its values, or with a color bar if the annotations would not fit."""
    matrix = np.nan_to_num(matrix)
    ticks = np.arange(len(names))
    low = matrix.min()
    high = matrix.max()
    set_figure_height(axes, 300)
    mesh = axes.pcolormesh(ticks, ticks, matrix, cmap="Blues", vmin=low - 0.05 * (high - low), vmax=high)
    set_row_labels(axes, names, 12)
    labels = truncate_labels(names, 12)
    axes.set_xticks(ticks, labels, rotation=45, ha="right", rotation_mode="anchor")
    _set_margins(axes, bottom=_AXIS_LABEL_POINTS + 14 + 0.71 * _FONT_POINTS * max(map(estimate_text_width, labels)))
    if len(names) > _MAX_ANNOTATED_HEATMAP_SIZE:
        _set_margins(axes, right=30 + _FONT_POINTS * estimate_text_width(formatter(high)))
        color_bar = axes.figure.colorbar(mesh, cax=axes.inset_axes([1.03, 0, 0.04, 1]))
        color_bar.solids.set_rasterized(False)
        color_bar.set_ticks([low, high], labels=[formatter(low), formatter(high)])
        return
    font_points = min(
        _FONT_POINTS,
        axes.get_position().width * _WIDTH_POINTS / len(names) / (0.5 + estimate_text_width(formatter(high))),
    )
    for (row, column), value in np.ndenumerate(matrix):
        color = "white" if value > (low + high) / 2 else "black"
        axes.text(column, row, formatter(value), ha="center", va="center", fontsize=font_points, color=color)


def _format_ticks(ticks: list[float]) -> list[str]:
    """Return the tick labels, without the rounding error that the locator accumulates."""
    tolerance = 1e-9 * (max(ticks, default=0) - min(ticks, default=0))
    values = [0.0 if abs(tick) < tolerance else float(tick) for tick in ticks]
    return [f"{value:,.12g}" if abs(value) < 1e12 else format_number(value, 6) for value in values]


def _get_height_points(axes: Any) -> float:
    return axes.figure.get_figheight() * 72


def _set_margins(axes: Any, **margin_points: float) -> None:
    fractions = {
        side: points / (_WIDTH_POINTS if side in ("left", "right") else _get_height_points(axes))
        for side, points in margin_points.items()
    }
    axes.figure.subplots_adjust(
        **{side: 1 - fraction if side in ("right", "top") else fraction for side, fraction in fractions.items()}
    )


def _position_axis_labels(axes: Any) -> None:
    """Move the axis labels to the figure's edges, centered on the axes as far as their length allows."""

    def compute_center(interval: np.ndarray, label: str, length_points: float) -> float:
        half_length = (_FONT_POINTS * estimate_text_width(label) / 2 + 4) / length_points
        return float(np.clip(interval.mean(), half_length, 1 - half_length))

    x = compute_center(axes.get_position().intervalx, axes.get_xlabel(), _WIDTH_POINTS)
    y = compute_center(axes.get_position().intervaly, axes.get_ylabel(), _get_height_points(axes))
    axes.xaxis.set_label_coords(x, 16 / _get_height_points(axes), transform=axes.figure.transFigure)
    axes.yaxis.set_label_coords(15 / _WIDTH_POINTS, y, transform=axes.figure.transFigure)
    axes.set_title("", y=1)  # with a fixed position, Matplotlib skips measuring all artists
