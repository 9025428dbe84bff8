"""The one rule by which `rdk build` and `rdk compare` choose a setting."""

from collections.abc import Sequence
from typing import Protocol

from rdk.evaluate.cycle import Cycle
from rdk.evaluate.intervals import FEWEST, Draws, estimate, ratio
from rdk.evaluate.results import Row
from rdk.heads.registry import HEADS
from rdk.store.recommendation import Recommendation

_WORTH = 1.01
FEWEST_POSITIONS = 500


class Lines(Protocol):
    """How each engine serves a row."""

    def commands(self, row: Row) -> dict[str, list[str]]: ...

    def flags(self, row: Row) -> dict[str, str]: ...


def recommend(
    rows: Sequence[Row],
    speeds: Sequence[Draws],
    cycle: Cycle,
    evidence: str,
    lines: Lines,
    rough: bool = False,
) -> Recommendation:
    """`speeds` are the rows' against the first, the full head's, and `evidence` names the text."""
    row = rows[_choose(rows, speeds)]
    speedup = row.figures["speedup"]
    fastest = max((x for x in rows if x.is_eligible), key=lambda x: x.figures["speedup"].value)
    promising = row is rows[0] and fastest.figures["speedup"].value >= _WORTH
    fitted_first = sorted(rows, key=lambda x: x.map is not None)
    return Recommendation(
        setting=row.label,
        speedup=speedup.value,
        speedup_interval=(speedup.low, speedup.high),
        device=cycle.card.name,
        batch=cycle.batch,
        commands=lines.commands(row),
        flags=lines.flags(row),
        tree=str(cycle.shape),
        evidence=evidence,
        slower=[] if rough else [x.label for x in fitted_first if x.figures["speedup"].high < 1],
        promising=fastest.label if promising else None,
        rough=rough,
    )


def _choose(rows: Sequence[Row], speeds: Sequence[Draws]) -> int:
    """Of those that beat the full head, the simplest that the fastest does not beat."""

    def beats(one: int, other: int) -> bool:
        gain = estimate(ratio(speeds[one], speeds[other]))
        return gain.value >= _WORTH and gain.low > 1

    paying = [index for index, row in enumerate(rows) if row.is_eligible and beats(index, 0)]
    fastest = max(paying, key=lambda index: speeds[index][0], default=0)
    tied = [index for index in paying if not beats(fastest, index)]
    return min(tied, key=lambda index: _complexity(rows[index]), default=0)


def _complexity(row: Row) -> tuple[int, float]:
    """Among one head's maps, retention decides: unlike time, it is the same in every run."""
    retention = row.figures["retention"].value if "retention" in row.figures else 0
    return list(HEADS).index(row.head) if row.head in HEADS else len(HEADS), -retention


def too_few(conversations: Sequence[int], positions: int) -> str | None:
    """The warning for a sample that is too small, given each prompt's conversation."""
    if (count := len({*conversations})) >= FEWEST and positions >= FEWEST_POSITIONS:
        return None
    unit = "prompt" if count == len(conversations) else "conversation"
    return (
        f"too small a sample to rely on: {count} {unit}{'s' * (count > 1)} and {positions:,} "
        f"tokens of answers. Give at least {FEWEST} {unit}s, with {FEWEST_POSITIONS} tokens in all"
    )
