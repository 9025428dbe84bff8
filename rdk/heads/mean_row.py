"""SGLang PR 8393: `prior` without the full head.

One more row, the mean of the cold rows, stands for them all. By Jensen's inequality, its logit
plus the log of their number is a lower bound on the log of their mass.
"""

import math

import torch
from torch import Tensor

from rdk.heads.base import Head
from rdk.heads.materials import Materials
from rdk.heads.prior import cold_shares
from rdk.heads.pruned import HotRowsHead


class MeanRowHead(HotRowsHead):
    def __init__(self, weight: Tensor, hot: Tensor, weaker: Tensor) -> None:
        super().__init__(weight, hot)
        cold, self._shares = cold_shares(self.hot, weaker)
        count = self.vocab_size - len(hot)
        parts = zip(self.weight.split(16384), cold.split(16384), strict=True)
        total = torch.stack([rows[kept].sum(0, dtype=torch.float32) for rows, kept in parts]).sum(0)
        self.rows = torch.cat([self.rows, (total / max(count, 1))[None].to(weight.dtype)])
        self._log_count = math.log(count) if count else -math.inf

    @classmethod
    def make(cls, materials: Materials) -> Head:
        return cls(materials.weight, materials.hot, materials.weaker)

    @property
    def bytes_per_step(self) -> int:
        return super().bytes_per_step + self._shares.nbytes

    def distribution(self, hidden: Tensor) -> Tensor:
        logits = self.logits(hidden, self.rows)
        logits[:, -1] += self._log_count
        probs = logits.softmax(-1)
        return (probs[:, -1:] * self._shares).index_copy_(1, self.hot, probs[:, :-1])
