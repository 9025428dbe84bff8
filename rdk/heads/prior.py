"""Two proposals to SGLang: share out the mass outside a map by a weaker drafter's probabilities."""

import math

import torch
from torch import Tensor

from rdk.heads.full import FullHead
from rdk.heads.pruned import HotRowsHead
from rdk.output_layer import CHUNK, OutputLayer


class PriorHead(FullHead):
    """PR 9539. It computes the full head, so it shows only what a fixed prior can win at best."""

    takes = ("hot", "weaker")
    uses_map = True

    def __init__(self, output: OutputLayer, hot: Tensor, weaker: Tensor) -> None:
        super().__init__(output)
        self.hot = hot.to(output.device)
        self._cold, self._shares = cold_shares(self.hot, weaker)

    def distribution(self, hidden: Tensor) -> Tensor:
        probs = super().distribution(hidden)
        cold_mass = (probs * self._cold).sum(-1, keepdim=True)
        return torch.where(self._cold, cold_mass * self._shares, probs)


def cold_shares(hot: Tensor, weaker: Tensor) -> tuple[Tensor, Tensor]:
    """Which tokens are cold, and each one's share of their mass: equal if `weaker` gives none."""
    cold = torch.ones(len(weaker), dtype=torch.bool).index_fill_(0, hot.cpu(), False)
    shares = weaker.cpu().double() * cold
    if not shares.any():
        shares = cold.double()
    return cold.to(hot.device), (shares / shares.sum()).nan_to_num().float().to(hot.device)


class MeanRowHead(HotRowsHead):
    """PR 8393. One more row, the mean of the cold rows, stands for them all. By Jensen's
    inequality, its logit plus the log of their number is a lower bound on their log mass."""

    takes = ("hot", "weaker")

    def __init__(self, output: OutputLayer, hot: Tensor, weaker: Tensor) -> None:
        super().__init__(output, hot)
        self._shares = cold_shares(self.hot, weaker)[1]
        count = self.vocab_size - len(hot)
        total = torch.stack([chunk.sum(0) for chunk in output.chunks()]).sum(0)
        for rows in self.rows.split(CHUNK):
            total -= rows.float().sum(0)
        self._mean = (total / max(count, 1))[None].to(output.dtype)
        self._log_count = math.log(count) if count else -math.inf

    @property
    def bytes_per_step(self) -> int:
        return super().bytes_per_step + 2 * self.dim + self._shares.nbytes

    def distribution(self, hidden: Tensor) -> Tensor:
        cold = self.logits(hidden, self._mean) + self._log_count
        probs = torch.cat([self.logits(hidden, self.rows), cold], 1).softmax(-1)
        return (probs[:, -1:] * self._shares).index_copy_(1, self.hot, probs[:, :-1])
