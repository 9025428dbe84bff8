"""What `rdk compare` and `rdk bench --ablate` find. docs/compare.md defines the figures."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rdk import __version__
from rdk.evaluate.intervals import Bootstrap, Draws, Estimate, Sums, estimates, ratio
from rdk.evaluate.loops import Loops
from rdk.maps import filler
from rdk.maps.reach import Reach
from rdk.store.recommendation import Recommendation

RECALL_AT = 8
Figures = dict[str, Estimate]
_SHARES = ("agreement", "recall", "cold_mass", "target_cold_mass", "overlap")
_COUNTS = ("agreement", "recall", "overlap", "committed", "drafted")  # that depend on the head
_PLAIN = ("head", "map", "size", "bytes", "microseconds", "output_throughput", "identical", "error")
_LOOPLESS = ("speedup", "retention", "accept_length")  # also given as NAME_without_loops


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
    throughputs: list[float] = field(default_factory=list)  # of each start of the engine
    identical: int | None = None  # answers that equal the reference row's
    timings: list[float] = field(default_factory=list)  # microseconds in each round
    note: str = ""  # what a reader must know beside the label
    filler: float = 0  # percent of its map

    @property
    def label(self) -> str:
        return self.head if self.map is None else f"{self.head}, {self.map} {self.size:,}"

    @property
    def title(self) -> str:
        """For people. Programs have `label`."""
        note = self.note or filler.named(self.filler)
        return f"{self.label} ({note})" if note else self.label

    @property
    def is_eligible(self) -> bool:
        """To be recommended. A map of filler owes its figures to the order of the ids."""
        return self.filler <= filler.MOSTLY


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
    recommendation: Recommendation | None = None
    reach: Reach | None = None  # if the drafter has rows for only some tokens
    version: str = __version__
    bundle_hash: str | None = None  # `Bundle.digest`
    command: str | None = None  # the command line or the call that gave this
    loops: Loops | None = None

    def cost(self, row: Row) -> float | None:
        """The row's bytes as a share of the full head's."""
        full = self.results[0].bytes
        return row.bytes / full if row.bytes and full else None

    def rows(self, *, by_category: bool = False) -> list[dict[str, Any]]:
        """Plain values under the same keys, as for a data frame: one row for each setting.

        An interval is NAME_low and NAME_high. `by_category` adds a row for each category of
        prompts, after each setting's own, whose category is None.
        """
        names = dict.fromkeys(name for row in self.results for name in row.figures)
        source = {name: getattr(self, name) for name in ("version", "bundle_hash", "command")}
        rows = []
        for row in self.results:
            own = {name: getattr(row, name) for name in _PLAIN}
            own |= {"filler": row.filler, "loop_share": self.loops.share if self.loops else None}
            own |= {"cost": self.cost(row), "recommended": row.label == self.recommended}
            groups = [(None, row.figures), *(row.categories.items() if by_category else ())]
            for category, figures in groups:
                cells: dict[str, float | None] = {}
                for name in names:
                    figure = figures.get(name)
                    low, high = (figure and figure.interval) or (None, None)
                    value = figure.value if figure else None
                    cells |= {name: value, f"{name}_low": low, f"{name}_high": high}
                rows.append({"label": row.label, "category": category} | own | cells | source)
        return rows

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
    return values | {f"{name}_interval": figure.interval for name, figure in figures.items()}


def fill_figures(
    rows: Sequence[Row],
    sums: Sequence[Sums],
    categories: Sequence[str],
    metric: str,
    speedup: Callable[[Row, dict[str, Draws], dict[str, Draws]], Draws] | None = None,
    *,
    conversations: Sequence[int] = (),
    looping: Collection[int] = (),
) -> list[dict[str, Draws]]:
    """From each row's sums for each prompt. `metric` names the figure that retention compares.

    Gives each row's resampled figures on all prompts.
    """

    def on(chosen: Sequence[int]) -> tuple[list[dict[str, Draws]], list[Figures]]:
        bootstrap = Bootstrap(chosen, conversations)
        drawn = [_figures(bootstrap.totals(own, _COUNTS)) for own in sums]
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
        return drawn, [estimates(own, bootstrap.size) for own in drawn]

    whole, overall = on(range(len(categories)))
    for row, figures in zip(rows, overall, strict=True):
        row.figures = figures
    for category in sorted({*categories}):
        chosen = [index for index, own in enumerate(categories) if own == category]
        for row, figures in zip(rows, on(chosen)[1], strict=True):
            row.categories[category] = figures
    if looping and (others := sorted({*range(len(categories))} - {*looping})):
        for row, figures in zip(rows, on(others)[1], strict=True):
            row.figures |= {f"{x}_without_loops": figures[x] for x in _LOOPLESS if x in figures}
    return whole


def _figures(totals: Mapping[str, Draws]) -> dict[str, Draws]:
    shares = [name for name in totals if name in _SHARES]
    figures = {name: 100 * ratio(totals[name], totals["positions"]).clip(0, 1) for name in shares}
    if "expected_cycles" in totals:
        figures["expected_length"] = ratio(totals["drafted"], totals["expected_cycles"])
    if "cycles" in totals:
        figures["accept_length"] = ratio(totals["committed"], totals["cycles"])
    return figures
