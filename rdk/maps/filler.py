"""Filler: the lowest unseen ids, which fill up a map when the text has too few distinct tokens."""

from collections.abc import Sequence
from itertools import count

MOSTLY = 50  # percent: no map with more is recommended


def filler_in(ids: Sequence[int]) -> float:
    """From a map alone, in percent. Filler comes last, in rising order, and leaves no id out."""
    kept = set(ids)
    gap = next(token for token in count() if token not in kept)
    start = max((at for at in range(1, len(ids)) if ids[at] < ids[at - 1]), default=0)
    return 100 * sum(token < gap for token in ids[start:]) / len(ids)


def named(filler: float) -> str:
    """For beside a map's name. Nothing if it rounds to none."""
    return f"{filler:.0f}% filler" if round(filler) else ""
