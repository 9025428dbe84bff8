"""Fitting the boosted head's numbers to the target's choices, among a sketch's likeliest tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rdk.heads.boosted.numbers import LIMIT, Numbers
from rdk.kernels import reference
from rdk.kernels.context import Matches
from rdk.stats.reservoir import Reservoir

GREEDY = 0.3  # the temperature that stands in for greedy decoding, which has no gradient
COLUMNS = 64  # of a state's likeliest tokens, among which the numbers are fitted


@dataclass(frozen=True)
class Scored:
    """What a sketch makes of some lessons, on the CPU."""

    lessons: Reservoir
    logits: Tensor
    ids: Tensor
    foreign: Tensor
    offset: float  # that is in the logits already

    def fit(self, temperature: float, with_context: bool) -> Numbers:
        def scores(x: Tensor) -> tuple[Tensor, Tensor]:
            return self._scores(x[0].exp(), x[1], x[2:])

        size = 2 + 7 * with_context
        logits, ids = scores(torch.zeros(size))
        teacher = teacher_for(self.lessons, ids, temperature) * logits.isfinite()
        x = minimise(lambda x: scores(x)[0], teacher, size)
        x[0], x[1] = x[0].exp().clamp(min=1 / LIMIT), x[1] + self.offset
        scale, offset, *weights = (round(value, 4) for value in x.clamp(-LIMIT, LIMIT).tolist())
        return Numbers(scale, offset, weights or None)

    def drafts(self, numbers: Numbers) -> Tensor:
        x = torch.tensor([numbers.scale, numbers.offset - self.offset, *(numbers.weights or ())])
        logits, ids = self._scores(x[0], x[1], x[2:])
        return ids.gather(1, logits.argmax(1, keepdim=True))[:, 0]

    def _scores(self, scale: Tensor, shift: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits + shift * self.foreign[self.ids]
        if not len(weights):
            return scale * logits.log_softmax(1), self.ids
        matches = Matches(self.lessons["matches"].cpu(), self.lessons["evidence"].cpu())
        numbers = torch.cat([scale[None], weights])
        return reference.mix(logits, self.ids, matches, self.foreign, numbers)


def likeliest(logits: Tensor, ids: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Of each row's scored tokens, the best `COLUMNS`, or `most` if that is fewer."""
    values, columns = logits.topk(min(COLUMNS, most))
    return values, ids.gather(1, columns)


def teacher_for(lessons: Reservoir, ids: Tensor, temperature: float) -> Tensor:
    """The target's probability, at this temperature, of each of these [N, n] tokens."""
    probs = (lessons["probs"].cpu().log() / temperature).softmax(1)
    return ((ids[:, :, None] == lessons["ids"].cpu()[:, None]) * probs[:, None]).sum(2)


@torch.enable_grad()
def minimise(scores: Callable[[Tensor], Tensor], teacher: Tensor, size: int) -> Tensor:
    """The numbers with the least cross-entropy. A weak prior holds them near 0, or no change."""
    x = torch.zeros(size, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [x], max_iter=50, tolerance_change=1e-5, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        surprise = -(teacher * scores(x).log_softmax(1).where(teacher > 0, 0)).sum()
        total = (surprise + x.square().sum() / 2) / len(teacher)
        total.backward()
        return total.detach()

    optimiser.step(loss)
    return x.detach().nan_to_num()
