"""Checking a serving head against the exact one, on a few real states now and then."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from rdk.heads.head import Head
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.output_layer import OutputLayer
from rdk.serving.room import AUDITED

_SOONEST, _RAREST = 16, 256  # cycles between two audits: at first, and once they have doubled
_WINDOW = 512  # the latest states, on which agreement is reported
FITTED = 0.995  # the agreement that a built sketch is held to

# For each state, on one rank: the highest exact logit, and that of the head's top token.
Findings = list[list[float]]


class Audit:
    """Agreement is how often the head's top token, with no context, is the exact head's.

    A rank looks at its own rows alone, so one that fails leaves no other waiting on its device.
    """

    def __init__(self, head: Head, output: OutputLayer) -> None:
        self._head, self._own = head, output
        layer = self._layer()
        self._tokens, self._device = layer.tokens.to(layer.device), layer.device
        with torch.inference_mode(False):  # always so many, so that no kernel is compiled later
            self.states = layer.rows(torch.arange(AUDITED) % len(layer.weight)).to(layer.dtype)
        self._pending: tuple[Tensor, Any] | None = None
        self._window: deque[bool] = deque(maxlen=_WINDOW)
        self.expected = FITTED if isinstance(head, SketchHead) else None
        self._last, self._gap = 0, _SOONEST

    @property
    def agreement(self) -> float:
        return sum(self._window) / max(len(self._window), 1)

    @property
    def has_fallen(self) -> bool:
        """Whether it misses over twice as often as expected, and not by chance."""
        if self.expected is None:
            return False
        return self._window.count(False) > 2 * (1 - self.expected) * len(self._window) + 5

    def begin_anew(self, expected: float | None) -> None:
        self.expected, self._pending, self._gap = expected, None, _SOONEST
        self._window.clear()

    def offer(self, states: Tensor, cycle: int) -> None:
        """Begin on some of these, if one is due. They are spread out, as neighbours are alike."""
        if not len(states) or self._pending or cycle - self._last < self._gap:
            return
        self._last, self._gap = cycle, min(2 * self._gap, _RAREST)
        some = states[:: -(-len(states) // AUDITED)]
        self.states[: len(some)] = some
        logits, done = self.logits()[: len(some)], torch.get_device_module(self._device).Event()
        self._pending = logits.to("cpu", non_blocking=logits.is_cuda), done
        done.record()

    def logits(self) -> Tensor:
        """`Findings` for all of `states`."""
        head, exact = self._head, self._layer().logits(self.states)
        if not isinstance(head, SketchHead):
            drafted = head.argmax(self.states)
        else:  # the sketch, unless it pays at no number of rows
            drafted = head.step.argmax(*head.score_here(self.states, True, head.sketch_is_used))
        theirs = exact.where(self._tokens == drafted[:, None], -torch.inf)
        return torch.stack([exact.amax(1), theirs.amax(1)], 1)

    def collect(self) -> Findings:
        if self._pending is None:
            return []
        (logits, done), self._pending = self._pending, None
        done.synchronize()  # long since, in a busy server
        return logits.tolist()

    def count(self, findings: list[Findings]) -> None:
        """Of all ranks. A tie for the exact head's top counts."""
        for ranks in zip(*findings, strict=True):
            self._window.append(max(got for _, got in ranks) >= max(best for best, _ in ranks))
        if self.expected is None and len(self._window) == _WINDOW:
            self.expected = min(self.agreement, FITTED)

    def _layer(self) -> OutputLayer:
        return self._head.output if isinstance(self._head, SketchHead) else self._own
