"""Drawing each of a comparison's plots."""

import textwrap
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from rdk.evaluate.document import choice_of
from rdk.evaluate.intervals import Estimate
from rdk.evaluate.results import Comparison, Row
from rdk.evaluate.terms import is_measured
from rdk.heads.registry import HEADS
from rdk.markup import one_line

_PALETTE = ["#222222", "#0072b2", "#cc79a7", "#56b4e9", "#009e73", "#b8a400", "#d55e00", "#6a3d9a"]
_COLOURS = dict(zip(HEADS, cycle(_PALETTE), strict=False))
_CHOSEN, _OTHER = "#111111", "#666666"  # elsewhere, a colour stands for a head
_MARKERS = "osD^vP<>X"
_MOST_ROWS = 8  # in the plot by category


def speed(axes: Axes, comparison: Comparison) -> None:
    """The figure that the recommendation is chosen by, the fastest at the top."""
    rows = [row for row in comparison.results if "speedup" in row.figures]
    rows.sort(key=lambda row: row.figures["speedup"].value)
    labels = []
    for place, row in enumerate(rows):
        is_chosen = row.label == choice_of(comparison)
        (value,), errors = _with_errors([row.figures["speedup"]])
        colour = _CHOSEN if is_chosen else _OTHER
        axes.errorbar([value], [place], None, errors, "o", color=colour, capsize=2)
        beside: dict[str, Any] = dict(xycoords=axes.get_yaxis_transform(), va="center")
        axes.annotate(f"{value:.2f}×", (1.03, place), color=colour, **beside)
        labels.append(_label(row.label) + "\n(recommended)" if is_chosen else _label(row.title))
        if is_chosen:
            axes.axhspan(place - 0.5, place + 0.5, color="#fdf3ec", zorder=0)
    axes.axvline(1, color="#222222", linewidth=0.8, zorder=1)
    axes.set_yticks(range(len(rows)), labels, fontsize=9)
    axes.yaxis.grid(False)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    how = "measured" if is_measured(comparison) else "estimated"
    axes.set(xlabel=f"{how} speed, × the full head's", ylim=(-0.5, len(rows) - 0.5))


def cost_series(comparison: Comparison) -> dict[tuple[str, str | None], list[Row]]:
    series: dict[tuple[str, str | None], list[Row]] = {}
    for row in sorted(comparison.results, key=lambda row: row.size):
        if comparison.cost(row) and "retention" in row.figures:
            series.setdefault((row.head, row.map), []).append(row)
    return series


def retention_against_cost(axes: Axes, comparison: Comparison) -> None:
    for index, ((head, by), rows) in enumerate(cost_series(comparison).items()):
        values, errors = _with_errors([row.figures["retention"] for row in rows])
        axes.errorbar(
            [comparison.cost(row) or 1 for row in rows],
            values,
            errors,
            label=_label(f"{head}, {by}" if by else head),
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


def best_rows(comparison: Comparison) -> list[Row]:
    """All but the full head. Of a large sweep, each head's recommended or else best setting."""
    rows = [row for row in comparison.results[1:] if "retention" in row.figures]
    if len(rows) <= _MOST_ROWS:
        return rows
    rows.sort(key=lambda row: (row.label == choice_of(comparison), row.figures["retention"].value))
    return list({row.head: row for row in rows}.values())


def by_category(axes: Axes, comparison: Comparison) -> None:
    rows, names = best_rows(comparison), list(comparison.results[0].categories)
    for index, row in enumerate(rows):
        places = [i for i, name in enumerate(names) if "retention" in row.categories[name]]
        values, errors = _with_errors([row.categories[names[i]]["retention"] for i in places])
        shift = 0.8 * ((index + 0.5) / len(rows) - 0.5)
        colour, marker = _COLOURS.get(row.head, "#777777"), _MARKERS[index % len(_MARKERS)]
        style: dict[str, Any] = dict(color=colour, markersize=4, linewidth=1)
        heights = [place + shift for place in places]
        axes.errorbar(values, heights, None, errors, marker, label=_label(row.label), **style)
    axes.set_yticks(range(len(names)), [_label(name) for name in names], fontsize=9)
    axes.yaxis.grid(False)
    axes.axvline(100, color="#222222", linewidth=0.8, zorder=1)
    for place in range(1, len(names), 2):
        axes.axhspan(place - 0.5, place + 0.5, color="#f4f4f4", zorder=0)
    axes.set(xlabel="retention, %", ylim=(len(names) - 0.5, -0.5))


def _label(text: str) -> str:
    """Short enough to leave room for the plot. The tables have it whole."""
    lines = textwrap.wrap(one_line(text), 24)
    return "\n".join(lines[:2]) + "…" * (len(lines) > 2)


def _with_errors(figures: list[Estimate]) -> tuple[list[float], list[list[float]]]:
    below = [0 if own.rough else max(own.value - own.low, 0) for own in figures]
    above = [0 if own.rough else max(own.high - own.value, 0) for own in figures]
    return [figure.value for figure in figures], [below, above]


def _log_x(axes: Axes, form: str) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(LogLocator(2, numticks=6))
    axes.xaxis.set_major_formatter(form)
    axes.xaxis.set_minor_formatter(NullFormatter())
