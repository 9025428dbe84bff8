"""Which plots a comparison has, and making figures of them. Each is as wide as a phone, or as a
paper's column."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from rdk.errors import RdkWarning
from rdk.evaluate import plots
from rdk.evaluate.results import Comparison

_WIDTH = 4.8  # inches
_TALLEST = 40.0
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, in the reader's fonts
    "svg.hashsalt": "rdk",
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 9,
}
_WIDER_FONTS = {"Noto Sans CJK JP", "WenQuanYi Zen Hei", "Droid Sans Fallback", "Arial Unicode MS"}


class Plot(NamedTuple):
    name: str
    draw: Callable[[Axes, Comparison], None]
    height: float  # in inches
    caption: str


def plots_of(comparison: Comparison) -> list[Plot]:
    """Those that have something to show. The first is the one that the advice rests on."""
    rows, found = comparison.results, []
    if timed := sum("speedup" in row.figures for row in rows):
        text = (
            "Each setting's speed, with its 95% interval. A setting beats the full head only if "
            "all of its interval is right of the line. In a tie, the simplest is recommended."
        )
        found.append(Plot("speed", plots.speed, 0.9 + 0.38 * timed, text))
    if (kept := plots.best_rows(comparison)) and len(rows[0].categories) > 1:
        height = 1 + 0.1 * len(kept) + len(rows[0].categories) * max(0.3, 0.08 * len(kept))
        text = "Of a large sweep, the plot has only each head's best setting."
        text *= len(kept) < sum("retention" in row.figures for row in rows[1:])
        found.append(Plot("categories", plots.by_category, height, text))
    if series := len(plots.cost_series(comparison)):
        text = "What each head reads, and how well it drafts. Fewer bytes need not be less time."
        found.append(Plot("cost", plots.retention_against_cost, 3 + 0.1 * series, text))
    if comparison.coverage:
        text = "How many of the answers' tokens a map holds, for each ranking and size."
        found.append(Plot("coverage", plots.coverage_against_size, 3.3, text))
    return found


def figure_of(chosen: Sequence[Plot], comparison: Comparison) -> Figure:
    heights = [min(plot.height, _TALLEST) for plot in chosen]
    figure = Figure((_WIDTH, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(chosen), height_ratios=heights)
    for index, plot in enumerate(chosen):
        part = figure.add_subfigure(grid[index])
        plot.draw(axes := part.subplots(), comparison)
        if axes.get_legend_handles_labels()[0]:
            part.legend(loc="outside lower center", ncols=2, columnspacing=1)
    return figure


@contextmanager
def styled(*, draws_glyphs: bool = False) -> Iterator[None]:
    """An SVG leaves its glyphs to the reader's fonts. Other formats need this machine's."""
    wider = sorted(_WIDER_FONTS.intersection(get_font_names()))
    fonts: dict[Any, Any] = {"font.family": [*matplotlib.rcParams["font.family"], *wider]}
    with matplotlib.rc_context(_STYLE | fonts), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    if draws_glyphs and any("Glyph" in str(warning.message) for warning in caught):
        message = "matplotlib's fonts lack some characters of the labels: an .svg keeps them"
        warnings.warn(message, RdkWarning, stacklevel=2)


def to_svg(figure: Figure) -> str:
    """An element, for a page."""
    text, undated = io.StringIO(), dict.fromkeys(["Date", "Creator", "Format", "Type"])
    figure.savefig(text, format="svg", metadata=undated)
    return text.getvalue()[text.getvalue().index("<svg") :]
