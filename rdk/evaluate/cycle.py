"""The time of one draft and its verification, in microseconds. docs/estimate.md checks it."""

from dataclasses import dataclass

from rdk.drafters.kinds import TreeShape
from rdk.evaluate.cards import Card
from rdk.models.stack import Stack

_STEP = 0.5  # of a layer's kernels: those that a draft step has besides its layers and its head
_TREE, _BLOCK = 1.15, 1.55  # the host's work for such a draft, over that for a chain
_SHARPNESS = 6  # of the turn from the host's pace to the device's


@dataclass(frozen=True)
class Cycle:
    """All but the draft head, whose time is measured or estimated apart."""

    card: Card
    target: Stack  # its own head among its weights
    drafter: Stack
    shape: TreeShape
    is_block: bool = False
    batch: int = 1
    context: int = 0  # tokens that each request already has

    @property
    def passes(self) -> int:
        """Of the drafter and its head."""
        return 1 if self.is_block else self.shape.steps

    @property
    def head_rows(self) -> int:
        return self.batch * (self.shape.steps if self.is_block else self.shape.topk)

    def draft(self, head: float) -> float:
        """`head` is one call's time on `head_rows`. The first pass reads what was verified."""
        first, later = (self._pass(self.drafter, n) for n in (self.shape.tokens, self.shape.topk))
        return first + (self.passes - 1) * later + self.passes * (head + _STEP * self.card.layer)

    def on_device(self, head: float) -> float:
        return self.draft(head) + self._pass(self.target, self.shape.tokens)

    def whole(self, head: float) -> float:
        """The host and the device work side by side, so the slower sets the pace. Where they are
        about as fast, each waits for the other now and then."""
        host = self.card.host * (_BLOCK if self.is_block else _TREE if self.shape.topk > 1 else 1)
        return float((host**_SHARPNESS + self.on_device(head) ** _SHARPNESS) ** (1 / _SHARPNESS))

    def _pass(self, stack: Stack, tokens: int) -> float:
        card, rows = self.card, self.batch * tokens
        cache = self.batch * self.context * stack.cache_bytes / card.reads
        return stack.layers * card.layer + cache + card.matmul(stack.read(rows), stack.used, rows)
