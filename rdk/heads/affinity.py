"""Redistributing a map's mass by token affinity (arXiv 2506.03206).

Both formulas come from summaries of the paper, whose full text we could not open.
"""

import torch
from torch import Tensor

from rdk.heads.head import spread
from rdk.heads.pruned import HotRowsHead
from rdk.output_layer import OutputLayer
from rdk.stats.covariance import Covariances
from rdk.stats.reservoir import Reservoir

TEMPERATURES = tuple(10.0**power for power in range(-12, -1))
_NEGLIGIBLE = 1e-7  # entries of M below this are dropped


class AffinityHead(HotRowsHead):
    """Mᵀ q, with q the pruned distribution and M the row softmax of the covariances."""

    takes = ("hot", "affinities")

    def __init__(self, output: OutputLayer, hot: Tensor, affinities: tuple[Covariances, float]):
        super().__init__(output, hot)
        covariances, temperature = affinities
        place = torch.full((self.vocab_size,), -1).index_copy_(0, hot.cpu(), torch.arange(len(hot)))
        sources = place[covariances.rows]
        entries = (sources, covariances.columns, covariances.values)
        sources, targets, values = (x[sources >= 0] for x in entries)
        highest = values.new_full([len(hot)], -torch.inf).scatter_reduce(0, sources, values, "amax")
        shares = ((values - highest[sources]) / temperature).exp()
        sources, targets, shares = (x[shares > _NEGLIGIBLE] for x in (sources, targets, shares))
        shares /= torch.zeros_like(highest).index_add_(0, sources, shares)[sources]
        self._entries = [x.to(output.device) for x in (sources, targets, shares.float()[:, None])]

    @property
    def bytes_per_step(self) -> int:
        return super().bytes_per_step + sum(entry.nbytes for entry in self._entries)

    def distribution(self, hidden: Tensor) -> Tensor:
        sources, targets, shares = self._entries
        moved = self.hot_probs(hidden).T.contiguous()[sources] * shares
        received = moved.new_zeros(self.vocab_size, len(hidden)).index_add_(0, targets, moved)
        return received.T.contiguous()


class LinearAffinityHead(HotRowsHead):
    """The O(V) form: (N q + θ p) / (N + p), normalised, with θ = p · q and N = V."""

    takes = ("hot", "weaker")

    def __init__(self, output: OutputLayer, hot: Tensor, weaker: Tensor) -> None:
        super().__init__(output, hot)
        self._weaker = weaker.to(output.device, torch.float32)

    @property
    def bytes_per_step(self) -> int:
        return super().bytes_per_step + self._weaker.nbytes

    def distribution(self, hidden: Tensor) -> Tensor:
        size, p = self.vocab_size, self._weaker
        q = spread(self.hot_probs(hidden), self.hot, size)
        mass = (size * q + (q @ p)[:, None] * p) / (size + p)
        return mass / mass.sum(1, keepdim=True)


def choose_temperature(
    output: OutputLayer, hot: Tensor, covariances: Covariances, held_out: Reservoir
) -> float:
    """The one whose drafts overlap most with the target's top tokens."""
    columns = (held_out[x][:1024].to(output.device).split(32) for x in ("hidden", "ids", "probs"))
    batches = list(zip(*columns, strict=True))

    def overlap(temperature: float) -> float:
        q = AffinityHead(output, hot, (covariances, temperature)).probs
        return sum(float(q(x).gather(1, ids.long()).minimum(p).sum()) for x, ids, p in batches)

    return max(TEMPERATURES, key=overlap)
