"""The boosted head behind the head interface."""

from copy import copy
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.heads.boosted.numbers import Additions, Numbers
from rdk.heads.head import Head
from rdk.heads.sketch.fit import FittedSketch
from rdk.heads.sketch.restored_layer import RestoredLayer
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.kernels.context import Boosted, Context
from rdk.output_layer import OutputLayer

if TYPE_CHECKING:
    from rdk.store.materials import Materials


class BoostedHead(SketchHead):
    """The sketch of a layer that may have restored rows, with a bonus for the context's tokens."""

    additions: ClassVar[Additions | None] = None  # by default, those that paid
    _context: Context | None = None

    def __init__(self, output: OutputLayer, fitted: FittedSketch, numbers: Numbers) -> None:
        super().__init__(output, fitted)
        self.numbers, self.takes_context = numbers, numbers.weights is not None
        self._scales = numbers != Numbers() or isinstance(output, RestoredLayer)
        self._foreign = output.foreign.to(output.device, torch.int8)
        self._numbers = _tensor(numbers).to(output.device)

    @classmethod
    def make(cls, materials: "Materials") -> Head:
        return cls(*materials.boost(cls.additions))

    def take_numbers(self, numbers: Numbers) -> None:
        """In place, and without waiting for the device."""
        values = _tensor(numbers)
        self._numbers.copy_(values.pin_memory() if self._numbers.is_cuda else values, True)
        self.numbers = numbers

    def given(self, context: Tensor | Context) -> Head:
        head = copy(self)
        head._context = context if isinstance(context, Context) else self._checked(context)
        return head

    def score(self, hidden: Tensor, top_only: bool = False) -> tuple[Tensor, Tensor]:
        if self._context is None or not self.takes_context:
            logits, ids = super().score(hidden, top_only)
            return logits * self._numbers[0] if self._scales else logits, ids
        return self._boosted(hidden, self._context, top_only)[:2]

    def argmax(self, hidden: Tensor) -> Tensor:
        if self._context is None or not self.takes_context:
            return super().argmax(hidden)
        return self._boosted(self._rows(hidden), self._context, True).top.view(hidden.shape[:-1])

    def top_logits(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        logits, ids = super().top_logits(hidden, k)
        return logits / self._numbers[0], ids

    def _boosted(self, hidden: Tensor, context: Context, top_only: bool) -> Boosted:
        scored = super().score(hidden, top_only)
        boosted: Boosted = self.kernels.boost(*scored, context, self._foreign, self._numbers)
        return boosted

    def _checked(self, tokens: Tensor) -> Context:
        if tokens.ndim not in (1, 2) or tokens.is_floating_point():
            raise RdkError(f"a context is [T] or [B, T] ids, not {tokens.dtype} {[*tokens.shape]}")
        tokens = torch.atleast_2d(tokens).to(self.output.device)
        return Context.of(tokens.where((tokens >= 0) & (tokens < self.vocab_size), -1))


class RestoredHead(BoostedHead):
    additions = "restored"


class ContextHead(BoostedHead):
    additions = "context"


def _tensor(numbers: Numbers) -> Tensor:
    return torch.tensor([numbers.scale, *(numbers.weights or ())], dtype=torch.float32)
