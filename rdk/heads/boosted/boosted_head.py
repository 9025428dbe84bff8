"""The boosted head behind the head interface."""

from copy import copy
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.heads.boosted.numbers import Additions, Numbers
from rdk.heads.head import Head
from rdk.heads.sketch.fit import FittedSketch
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.kernels.context import Context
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
        self._foreign = output.foreign.to(output.device, torch.int8)
        values = [numbers.scale, *(numbers.weights or ())]
        self._numbers = torch.tensor(values, dtype=torch.float32, device=output.device)

    @classmethod
    def make(cls, materials: "Materials") -> Head:
        return cls(*materials.boost(cls.additions))

    def given(self, context: Tensor | Context) -> Head:
        head = copy(self)
        head._context = context if isinstance(context, Context) else self._checked(context)
        return head

    def score(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        if self._context is None or not self.takes_context:
            logits, ids = super().score(hidden)
            return logits if self.numbers.scale == 1 else logits * self._numbers[0], ids
        with self.kernels.matching(self._context, len(hidden)) as matches:
            logits, ids = super().score(hidden)
        logits, ids = self.kernels.mix(logits, ids, matches, self._foreign, self._numbers)
        return logits, ids

    def _checked(self, tokens: Tensor) -> Context:
        if tokens.ndim not in (1, 2) or tokens.is_floating_point():
            raise RdkError(f"a context is [T] or [B, T] ids, not {tokens.dtype} {[*tokens.shape]}")
        tokens = torch.atleast_2d(tokens).to(self.output.device)
        return Context.of(tokens.where((tokens >= 0) & (tokens < self.vocab_size), -1))


class RestoredHead(BoostedHead):
    additions = "restored"


class ContextHead(BoostedHead):
    additions = "context"
