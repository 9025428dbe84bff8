"""A comparison as rows of text, for the terminal and for the report."""

from collections.abc import Callable

from rdk.evaluate.intervals import Estimate
from rdk.evaluate.results import RECALL_AT, Comparison, Row
from rdk.printing import printable

Table = tuple[list[str], list[list[str]]]  # the header and the rows

_METRICS = {
    "agreement": "how often a head's top token is the target's",
    "overlap": "the overlap Σ min(p, q) of a head's distribution with the target's",
    "accept_length": "accept length",
}


def explanation(comparison: Comparison) -> str:
    text = f"Retention is {_METRICS[comparison.metric]}, as a percentage of the full head's. "
    if any("accept_length" in row.figures for row in comparison.results):
        text += "Accept length counts the target's own extra token, as SGLang's does. "
    if any("speedup" in row.figures for row in comparison.results):
        text += "Speed is an estimate from the heads' times on this device. "
    return text + "Brackets hold 95% intervals, from a paired bootstrap over prompts."


def main_table(comparison: Comparison) -> Table:
    def figure(name: str, digits: int, interval: bool = False) -> Callable[[Row], str]:
        return lambda row: _shown(row.figures.get(name), digits, interval)

    columns: dict[str, Callable[[Row], str]] = {
        "head": lambda row: row.label,
        "bytes": lambda row: _number(comparison.cost(row), ".3f"),
        "µs": lambda row: _number(row.microseconds, ",.0f"),
        "retention %": figure("retention", 1, True),
        "agreement %": figure("agreement", 1),
        "overlap %": figure("overlap", 1),
        f"top-{RECALL_AT} %": figure("recall", 1),
        "cold mass %": figure("cold_mass", 1),
        "accept length": figure("accept_length", 2, True),
        "behind sketch": figure("behind_sketch", 2, True),
        "speed": figure("speedup", 2),
        "tokens/s": lambda row: _number(row.output_throughput, ",.1f"),
        "error": lambda row: row.error or "",
    }
    cells = {name: [cell(row) for row in comparison.results] for name, cell in columns.items()}
    cells = {name: column for name, column in cells.items() if any(column)}
    return list(cells), [list(row) for row in zip(*cells.values(), strict=True)]


def category_table(comparison: Comparison, *, intervals: bool = True) -> Table:
    names = list(comparison.results[0].categories)
    rows = []
    for row in filter(lambda row: row.figures, comparison.results[1:]):
        figures = (row.categories[name].get("retention") for name in names)
        rows.append([row.label, *(_shown(figure, 1, intervals) for figure in figures)])
    return ["retention %", *names], rows


def missed_table(comparison: Comparison, most: int = 10) -> Table:
    rows = []
    for row in filter(lambda row: row.missed, comparison.results):
        tokens = (f"{printable(repr(token.text))}×{token.count}" for token in row.missed[:most])
        rows.append([row.label, "  ".join(tokens)])
    return ["head", "tokens most often missed, which the full head drafted"], rows


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _shown(figure: Estimate | None, digits: int, interval: bool) -> str:
    if figure is None:
        return ""
    value, low, high = (f"{x:.{digits}f}" for x in (figure.value, figure.low, figure.high))
    return f"{value} [{low}, {high}]" if interval else value
