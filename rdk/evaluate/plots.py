"""A comparison's plots, as SVG."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from rdk.evaluate.intervals import Estimate
from rdk.evaluate.results import Comparison, Row
from rdk.heads.registry import HEADS
from rdk.printing import printable

_STYLE = {
    "svg.fonttype": "none",  # text stays text, in the reader's fonts
    "svg.hashsalt": "rdk",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
_PALETTE = ["#222222", "#0072b2", "#cc79a7", "#56b4e9", "#009e73", "#b8a400", "#d55e00", "#6a3d9a"]
_COLOURS = dict(zip(HEADS, cycle(_PALETTE), strict=False))
_MARKERS = "osD^vP<>X"
_MOST_ROWS = 8  # in the plot by category


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the browser has fonts that matplotlib lacks
        yield


def to_svg(figure: Figure) -> str:
    text, undated = io.StringIO(), dict.fromkeys(["Date", "Creator", "Format", "Type"])
    figure.savefig(text, format="svg", metadata=undated)
    return text.getvalue()[text.getvalue().index("<svg") :]


def plot(
    draw: Callable[[Axes, Comparison], None], comparison: Comparison, height: float = 4
) -> str:
    with styled():
        figure = Figure((9, height), layout="constrained")
        draw(axes := figure.subplots(), comparison)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside right upper")
        return to_svg(figure)


def retention_against_cost(axes: Axes, comparison: Comparison) -> None:
    series: dict[tuple[str, str | None], list[Row]] = {}
    for row in sorted(comparison.results, key=lambda row: row.size):
        if row.bytes and "retention" in row.figures:
            series.setdefault((row.head, row.map), []).append(row)
    for index, ((head, by), rows) in enumerate(series.items()):
        values, errors = _with_errors([row.figures["retention"] for row in rows])
        axes.errorbar(
            [comparison.cost(row) or 1 for row in rows],
            values,
            errors,
            label=printable(f"{head}, {by}" if by else head),
            color=_COLOURS.get(head, "#777777"),
            marker=_MARKERS[index % len(_MARKERS)],
            markerfacecolor=None if head == "sketch" else "none",
            linewidth=1,
        )
    _log_x(axes, "{x:.3g}")
    axes.set(xlabel="bytes read, as a share of the full head's", ylabel="retention, %")


def coverage_against_size(axes: Axes, comparison: Comparison) -> None:
    for by, curve in comparison.coverage.items():
        axes.plot(list(curve), list(curve.values()), marker=".", label=by)
    _log_x(axes, "{x:,.0f}")
    axes.set(xlabel="ids in the map", ylabel="answers' tokens covered, %")


def by_category(axes: Axes, comparison: Comparison) -> None:
    """Of a large sweep, each head's best setting."""
    rows = [row for row in comparison.results[1:] if "retention" in row.figures]
    if len(rows) > _MOST_ROWS:
        rising = sorted(rows, key=lambda row: row.figures["retention"].value)
        rows = list({row.head: row for row in rising}.values())
    names = list(comparison.results[0].categories)
    for index, row in enumerate(rows):
        places = [i for i, name in enumerate(names) if "retention" in row.categories[name]]
        values, errors = _with_errors([row.categories[names[i]]["retention"] for i in places])
        shift = 0.8 * ((index + 0.5) / len(rows) - 0.5)
        colour, marker = _COLOURS.get(row.head, "#777777"), _MARKERS[index % len(_MARKERS)]
        style: dict[str, Any] = dict(color=colour, markersize=4, linewidth=1)
        heights = [place + shift for place in places]
        axes.errorbar(values, heights, None, errors, marker, label=printable(row.label), **style)
    axes.set_yticks(range(len(names)), [printable(name)[:32] for name in names])
    axes.yaxis.grid(False)
    for place in range(1, len(names), 2):
        axes.axhspan(place - 0.5, place + 0.5, color="#f4f4f4", zorder=0)
    axes.set(xlabel="retention, %", ylim=(len(names) - 0.5, -0.5))


def _with_errors(figures: list[Estimate]) -> tuple[list[float], list[list[float]]]:
    below = [max(figure.value - figure.low, 0) for figure in figures]
    above = [max(figure.high - figure.value, 0) for figure in figures]
    return [figure.value for figure in figures], [below, above]


def _log_x(axes: Axes, form: str) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(form)
    axes.xaxis.set_minor_formatter(NullFormatter())
