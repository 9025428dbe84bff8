"""Answers that go round in circles. A head that copies from the context drafts those best."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_SHORTEST = 16  # tokens of a repeat
_ALIKE = 7 / 8  # of them: the items of a list may differ in their numbers
_GRAM = 4  # tokens in a row, which any repeat that is so alike has in common


@dataclass(frozen=True)
class Loops:
    share: float  # percent of the answers' tokens
    prompts: list[int]  # those with an answer that loops, by their place in the run

    @staticmethod
    def of(*runs: Sequence[Sequence[int]]) -> "Loops":
        """Each run has an answer to every prompt."""
        counts = np.array([[looped_tokens(answer) for answer in run] for run in runs])
        tokens = sum(len(answer) for run in runs for answer in run)
        return Loops(
            100 * int(counts.sum()) / max(tokens, 1), np.flatnonzero(counts.sum(0)).tolist()
        )


def looped_tokens(answer: Sequence[int]) -> int:
    """Those that repeat the stretch just before them, whole and for at least `_SHORTEST` tokens."""
    tokens, looped = np.array(answer), np.zeros(len(answer), bool)
    for period in _periods(answer):
        same, width = tokens[period:] == tokens[:-period], max(period, _SHORTEST)
        sums = np.append(0, same.cumsum())
        if (repeats := sums[width:] - sums[:-width] >= _ALIKE * width).any():
            looped[period:] |= same & (np.convolve(repeats, np.ones(width)) > 0)
    return int(looped.sum())


def _periods(answer: Sequence[int]) -> set[int]:
    """How far back each run of tokens last stood."""
    latest: dict[tuple[int, ...], int] = {}
    periods = set()
    for at in range(len(answer) - _GRAM + 1):
        gram = tuple(answer[at : at + _GRAM])
        periods.add(at - latest.get(gram, at))
        latest[gram] = at
    return periods - {0}
