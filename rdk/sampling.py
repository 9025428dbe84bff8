"""From logits to the distribution that is sampled, and to tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rdk.errors import RdkError

if TYPE_CHECKING:  # the command line checks its arguments before it imports torch
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """How the target picks a token: greedily at temperature 0; else top-k, then top-p."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise RdkError(f"the temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise RdkError(f"top-p must be above 0 and at most 1, not {self.top_p}")
        if self.top_k is not None and self.top_k < 1:
            raise RdkError(f"top-k must be 1 or more, not {self.top_k}")

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-6

    def target_probs(self, logits: Tensor) -> Tensor:
        """[N, V] logits to the float32 distribution that is sampled; if greedy, the plain one."""
        if self.greedy:
            return logits.float().softmax(-1)
        logits = logits.float() / self.temperature
        if self.top_k and self.top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -math.inf)
        probs = logits.softmax(-1)
        if self.top_p < 1:
            best = probs.topk(min(1024, probs.shape[1])).values  # sorting all V is seldom needed
            if best.sum(1).min() < self.top_p:
                best = probs.sort(descending=True).values
            last = (best.cumsum(1) < self.top_p).sum(1, keepdim=True).clamp(max=best.shape[1] - 1)
            probs = probs * (probs >= best.gather(1, last))
            probs /= probs.sum(1, keepdim=True)
        return probs

    def draft_probs(self, probs: Tensor) -> Tensor:
        """A head's distribution at this temperature. As in SGLang, drafts are not truncated."""
        if self.greedy or self.temperature == 1:
            return probs
        mass = (probs / probs.amax(-1, keepdim=True)).pow_(1 / self.temperature)
        return mass.div_(mass.sum(-1, keepdim=True))

    def draw(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """[N, V] logits to [N] ids."""
        return logits.argmax(-1) if self.greedy else draw(self.target_probs(logits), generator)


def draw(mass: Tensor, generator: torch.Generator) -> Tensor:
    """One id for each row of [N, V], in proportion. torch.multinomial would draw V numbers."""
    import torch

    cumulative = mass.cumsum(-1)
    uniform = 1 - torch.rand(len(mass), 1, generator=generator).to(mass.device)  # never 0
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:])[:, 0]
