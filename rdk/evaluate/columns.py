"""A comparison as rows of text, for the terminal and for the reports."""

from collections.abc import Callable

from rdk.evaluate.intervals import Estimate
from rdk.evaluate.results import RECALL_AT, Comparison, Row
from rdk.evaluate.terms import METRICS, is_measured
from rdk.maps.reach import Lacking

Table = tuple[list[str], list[list[str]]]  # the header and the rows


def explanation(comparison: Comparison) -> str:
    """The least that a reader of the main table must know. `terms` has the rest."""
    text = f"Retention is {METRICS[comparison.metric]}, as a percentage of the full head's. "
    if any({"accept_length", "expected_length"} & set(row.figures) for row in comparison.results):
        text += "Accept length counts the target's own extra token, as SGLang's does. "
    if any("speedup" in row.figures for row in comparison.results):
        how = "measured" if is_measured(comparison) else "an estimate"
        text += f"Speed is {how}, as a factor of the full head's. "
    text += "Brackets hold 95% intervals, and are left out where the sample is too small. "
    if not all(row.is_eligible for row in comparison.results):
        text += "A map that is mostly filler needs more text, and is never recommended. "
    return (text + _loops(comparison)).strip()


def _loops(comparison: Comparison) -> str:
    if (loops := comparison.loops) is None:
        return ""
    if not loops.prompts:
        return "No answer loops."
    text = f"{loops.share:.1f}% of the answers' tokens lie in loops, which are easy to draft. "
    if (count := len(loops.prompts)) == (total := comparison.settings["prompts"]):
        return text + "Every answer loops, so these gains say little about other text."
    return text + f'The columns "no loops" leave out those answers: {count:,} of {total:,}.'


def main_table(comparison: Comparison) -> Table:
    """The columns that decide come first, and those with nothing in them are left out."""
    full, prompts = comparison.results[0], comparison.settings.get("prompts")

    def figure(name: str, digits: int, interval: bool = True) -> Callable[[Row], str]:
        return lambda row: shown(row.figures.get(name), digits, interval)

    def against_full(name: str, digits: int) -> Callable[[Row], str]:
        return lambda row: shown(row.figures.get(name), digits, row is not full)

    decoded = any("accept_length" in row.figures for row in comparison.results)
    columns: dict[str, Callable[[Row], str]] = {
        "head": lambda row: row.title,
        "speed": against_full("speedup", 2),
        "speed, no loops": against_full("speedup_without_loops", 2),
        "over plain": figure("over_plain", 2),
        "retention %": against_full("retention", 1),
        "retention %, no loops": against_full("retention_without_loops", 1),
        "accept length": figure("accept_length", 2),
        "accept length (est.)": figure("" if decoded else "expected_length", 2, False),
        "behind sketch": figure("behind_sketch", 2),
        "tokens/s": lambda row: _number(row.output_throughput, ",.1f"),
        "ms/token": figure("token_ms", 2, False),
        "identical": lambda row: "" if row.identical is None else f"{row.identical}/{prompts}",
        "bytes": lambda row: _number(comparison.cost(row), ".3f"),
        "µs": lambda row: _number(row.microseconds, ",.0f"),
        "agreement %": figure("agreement", 1, False),
        "overlap %": figure("overlap", 1, False),
        f"top-{RECALL_AT} %": figure("recall", 1, False),
        "error": lambda row: "failed" * bool(row.error),  # a warning says why
    }
    cells = {name: [cell(row) for row in comparison.results] for name, cell in columns.items()}
    cells = {name: column for name, column in cells.items() if any(column)}
    return list(cells), [list(row) for row in zip(*cells.values(), strict=True)]


def category_table(comparison: Comparison) -> Table:
    """A row for each category, as there are often a dozen. No rows if there is only one."""
    names = list(comparison.results[0].categories)
    heads = [row for row in comparison.results[1:] if "retention" in row.figures]
    rows = [
        [name, *(shown(head.categories[name].get("retention"), 1) for head in heads)]
        for name in names
    ]
    return ["retention %", *(head.title for head in heads)], rows if heads and names[1:] else []


def missed_table(comparison: Comparison, most: int = 10) -> Table:
    rows = []
    for row in filter(lambda row: row.missed, comparison.results):
        tokens = (str(Lacking(token.id, token.text, token.count)) for token in row.missed[:most])
        rows.append([row.title, "  ".join(tokens)])
    return ["head", "tokens most often missed, which the full head drafted"], rows


def shown(figure: Estimate | None, digits: int, interval: bool = True) -> str:
    if figure is None:
        return ""
    value, low, high = (f"{x:z.{digits}f}" for x in (figure.value, figure.low, figure.high))
    return f"{value} [{low}, {high}]" if interval and not figure.rough and low != high else value


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
