"""A token map (FR-Spec, arXiv 2502.14856): softmax over the hot rows, and zero elsewhere."""

from torch import Tensor

from rdk.heads.base import Head, spread, top
from rdk.heads.materials import Materials


class HotRowsHead(Head):
    """What the heads share that read only a map's rows."""

    uses_map = True
    hot: Tensor

    def __init__(self, weight: Tensor, hot: Tensor) -> None:
        super().__init__(weight)
        self.hot = hot.to(weight.device)
        self.rows = self.weight[self.hot]

    @property
    def bytes_per_step(self) -> int:
        return 2 * self.rows.numel()

    def hot_probs(self, hidden: Tensor) -> Tensor:
        return self.logits(hidden, self.rows).softmax(-1)


class PrunedHead(HotRowsHead):
    @classmethod
    def make(cls, materials: Materials) -> Head:
        return cls(materials.weight, materials.hot)

    def distribution(self, hidden: Tensor) -> Tensor:
        return spread(self.hot_probs(hidden), self.hot, self.vocab_size)

    def best(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if k > len(self.hot):
            return super().best(hidden, k)
        probs, columns = top(self.hot_probs(hidden), k)
        return probs, self.hot[columns]
