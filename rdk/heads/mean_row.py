"""SGLang PR 8393: `prior` without the full head.

One more row, the mean of the cold rows, stands for them all. By Jensen's inequality, its logit
plus the log of their number is a lower bound on the log of their mass.
"""

import math

import torch
from torch import Tensor

from rdk.heads.prior import cold_shares
from rdk.heads.pruned import HotRowsHead
from rdk.output_layer import OutputLayer


class MeanRowHead(HotRowsHead):
    takes = ("hot", "weaker")

    def __init__(self, output: OutputLayer, hot: Tensor, weaker: Tensor) -> None:
        super().__init__(output, hot)
        self._shares = cold_shares(self.hot, weaker)[1]
        count = self.vocab_size - len(hot)
        total = torch.stack([chunk.sum(0) for chunk in output.chunks()]).sum(0)
        total -= self.rows.sum(0, dtype=torch.float32)
        self.rows = torch.cat([self.rows, (total / max(count, 1))[None].to(output.dtype)])
        self._log_count = math.log(count) if count else -math.inf

    @property
    def bytes_per_step(self) -> int:
        return super().bytes_per_step + self._shares.nbytes

    def distribution(self, hidden: Tensor) -> Tensor:
        logits = self.logits(hidden, self.rows)
        logits[:, -1] += self._log_count
        probs = logits.softmax(-1)
        return (probs[:, -1:] * self._shares).index_copy_(1, self.hot, probs[:, :-1])
