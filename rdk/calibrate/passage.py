"""The unit of calibration: a stretch of tokens that the target has read or written."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from rdk.models.causal import States

_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Window:
    ids: Tensor  # [T], the target's input
    tokens: Tensor  # [N], what counts as its text: all of `ids`, or just an answer
    held_out: bool
    weight: float = 1

    @property
    def scored(self) -> slice:
        """The positions that count: one for each of `tokens`, at the end."""
        return slice(len(self.ids) - len(self.tokens), None)


Passage = tuple[Window, States]


def content_of(windows: Sequence[Window]) -> bytes:
    """All of them that decides the statistics."""
    parts = [(w.ids.tolist(), w.tokens.tolist(), w.held_out, w.weight) for w in windows]
    return repr(parts).encode()


def is_held_out(index: int) -> bool:
    """One in six, from the second on, with no period that the order of the data could share."""
    return (index - 1) * _GOLDEN % 1 < 1 / 6
