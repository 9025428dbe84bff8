"""The baseline: softmax(W h)."""

from torch import Tensor

from rdk.heads.base import Head


class FullHead(Head):
    @property
    def bytes_per_step(self) -> int:
        return 2 * self.weight.numel()

    def distribution(self, hidden: Tensor) -> Tensor:
        return self.logits(hidden, self.weight).softmax(-1)
