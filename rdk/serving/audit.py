"""Checking a serving head against the exact one, on a few real states now and then."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from rdk.heads.head import Head
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.output_layer import OutputLayer
from rdk.serving.room import ROWS

# States at a time on a GPU, here and in a refit, so that no kernel is compiled while serving.

_EVERY = 128  # cycles between two audits of a busy server
_SOON = 16  # cycles before the first, or before one in idle time
_WINDOW = 512  # the latest states, on which agreement is reported
FITTED = 0.995  # the agreement that a built sketch is held to


class Audit:
    """Agreement is how often the head's top token, with no context, is the exact head's.

    All that it does follows from the count of cycles, so that ranks stay in step.
    """

    def __init__(self, head: Head, output: OutputLayer) -> None:
        self._head, self._own = head, output
        layer = self._layer()
        self._tokens, self._device = layer.tokens.to(layer.device), layer.device
        with torch.inference_mode(False):
            rows = ROWS if layer.device.type == "cuda" else 32
            self.states = layer.rows(torch.arange(rows) % len(layer.weight)).to(layer.dtype)
        self._fresh, self._cycles, self._due = 0, 0, _SOON
        self._pending: tuple[Tensor, Any] | None = None
        self._window: deque[bool] = deque(maxlen=_WINDOW)
        self.expected = FITTED if isinstance(head, SketchHead) else None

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
        self.expected, self._pending = expected, None
        self._window.clear()

    def on_cycle(self, states: Tensor) -> int:
        """Takes [requests, n, d]. Returns how many states' results have just come in."""
        self._cycles += 1
        if self._cycles % 2 == 0 and self._fresh < len(self.states):
            # At most 8 at a time: the states of one moment are too few texts, or too alike.
            first = self._cycles * 4 % len(states) if len(states) > 8 else 0
            some = states[first : first + 8, self._cycles // 2 % states.shape[1]]
            some = some[: len(self.states) - self._fresh]
            self.states[self._fresh : self._fresh + len(some)] = some
            self._fresh += len(some)
        if self._cycles < self._due:
            return self._collect() if self._cycles % 4 == 0 else 0
        self._start()
        return 0

    def on_idle(self) -> int:
        if self._pending is None and self._fresh and self._cycles >= _SOON:
            self._start()
        return self._collect()

    def agrees(self) -> Tensor:
        """bool, for each of `states`. A tie for the exact head's top counts."""
        layer = self._layer()
        drafted, logits = self._head.argmax(self.states)[:, None], layer.logits(self.states)
        theirs = logits.where(self._tokens == drafted, -torch.inf)
        both = torch.cat([logits.amax(1, keepdim=True), theirs.amax(1, keepdim=True)])
        best, got = (layer.shard.gather(both) if layer.shard else both).amax(1).chunk(2)
        return got >= best

    def _layer(self) -> OutputLayer:
        return self._head.output if isinstance(self._head, SketchHead) else self._own

    def _start(self) -> None:
        fresh, self._fresh, self._cycles, self._due = self._fresh, 0, 0, _EVERY
        agrees, done = self.agrees()[:fresh], torch.get_device_module(self._device).Event()
        self._pending = agrees.to("cpu", non_blocking=agrees.is_cuda), done
        done.record()

    def _collect(self) -> int:
        if self._pending is None:
            return 0
        (agrees, done), self._pending = self._pending, None
        done.synchronize()  # long since, in a busy server
        self._window.extend(agrees.tolist())
        if self.expected is None and len(self._window) == _WINDOW:
            self.expected = min(self.agreement, FITTED)
        return len(agrees)
