"""SGLang PR 9539: the full head's cold mass, shared out by a weaker drafter's probabilities.

It computes the full head, so it saves no time. It shows what a fixed prior can win back at best.
"""

import torch
from torch import Tensor

from rdk.heads.full import FullHead
from rdk.output_layer import OutputLayer


class PriorHead(FullHead):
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
