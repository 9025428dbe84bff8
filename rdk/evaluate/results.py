"""What `rdk compare` and `rdk bench --ablate` find. docs/compare.md defines the figures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rdk.evaluate.intervals import Bootstrap, Draws, Estimate, Sums, estimates, ratio

RECALL_AT = 8
Figures = dict[str, Estimate]


@dataclass(frozen=True)
class Missed:
    id: int
    text: str
    count: int  # times that the full head drafted it rightly and this head did not


@dataclass
class Row:
    head: str
    map: str | None  # a ranking or a file
    size: int  # the map's ids; V for a head with no map
    bytes: int | None = None
    microseconds: float | None = None
    figures: Figures = field(default_factory=dict)
    categories: dict[str, Figures] = field(default_factory=dict)
    missed: list[Missed] = field(default_factory=list)
    histogram: dict[int, int] = field(default_factory=dict)  # cycles of each accept length
    output_throughput: float | None = None
    error: str | None = None

    @property
    def label(self) -> str:
        return self.head if self.map is None else f"{self.head}, {self.map} {self.size:,}"


@dataclass
class Comparison:
    """`results[0]` is the full head, to which the others are compared."""

    results: list[Row]
    metric: str  # what `retention` compares
    settings: dict[str, Any]
    advice: str = ""
    recommended: str | None = None  # a row's label
    coverage: dict[str, dict[int, float]] = field(default_factory=dict)  # by ranking and size
    warnings: list[str] = field(default_factory=list)

    def cost(self, row: Row) -> float | None:
        """The row's bytes as a share of the full head's."""
        full = self.results[0].bytes
        return row.bytes / full if row.bytes and full else None

    def to_json(self) -> dict[str, Any]:
        """Each figure is a number, with its interval beside it as NAME_interval."""
        content = asdict(self)
        for row, flat in zip(self.results, content["results"], strict=True):
            del flat["figures"]
            flat |= {"label": row.label, "cost": self.cost(row), "retention": None}
            flat |= _flat(row.figures)
            flat["categories"] = {name: _flat(figures) for name, figures in row.categories.items()}
        return content


def _flat(figures: Figures) -> dict[str, object]:
    values = {name: figure.value for name, figure in figures.items()}
    return values | {f"{name}_interval": [f.low, f.high] for name, f in figures.items()}


def fill_figures(
    rows: Sequence[Row],
    sums: Sequence[Sums],
    categories: Sequence[str],
    metric: str,
    speedup: Callable[[Row, dict[str, Draws], dict[str, Draws]], Draws] | None = None,
) -> None:
    """From each row's sums for each prompt. `metric` names the figure that retention compares."""
    groups: dict[str | None, list[int]] = {None: list(range(len(categories)))}
    for index in sorted(range(len(categories)), key=categories.__getitem__):
        groups.setdefault(categories[index], []).append(index)
    for category, chosen in groups.items():
        bootstrap = Bootstrap(chosen)
        drawn = [_figures(bootstrap.totals(own)) for own in sums]
        full = drawn[0]
        sketch = next((drawn[i] for i, row in enumerate(rows) if row.head == "sketch"), {})
        for row, own in zip(rows, drawn, strict=True):
            for name, compared in (("retention", metric), ("accept_retention", "accept_length")):
                if compared in own and compared in full:
                    own[name] = 100 * ratio(own[compared], full[compared])
            if "accept_length" in own and "accept_length" in sketch and own is not sketch:
                own["behind_sketch"] = sketch["accept_length"] - own["accept_length"]
            if speedup:
                own["speedup"] = speedup(row, own, full)
            if category is None:
                row.figures = estimates(own)
            else:
                row.categories[category] = estimates(own)


def _figures(totals: Mapping[str, Draws]) -> dict[str, Draws]:
    shares = [name for name in totals if name not in ("positions", "committed", "cycles")]
    figures = {name: 100 * ratio(totals[name], totals["positions"]) for name in shares}
    if "cycles" in totals:
        figures["accept_length"] = ratio(totals["committed"], totals["cycles"])
    return figures
