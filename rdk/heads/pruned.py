"""A token map (FR-Spec, arXiv 2502.14856): softmax over the hot rows, and zero elsewhere."""

from torch import Tensor

from rdk.heads.base import Head, softmax_over


class PrunedHead(Head):
    def __init__(self, weight: Tensor, hot: Tensor) -> None:
        super().__init__(weight)
        self.hot = hot.to(weight.device)
        self.rows = self.weight[self.hot]

    @property
    def bytes_per_step(self) -> int:
        return 2 * self.rows.numel()

    def distribution(self, hidden: Tensor) -> Tensor:
        probs = softmax_over(self.rows, hidden)
        return probs.new_zeros(len(hidden), self.vocab_size).index_copy_(1, self.hot, probs)

    def best(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if k > len(self.hot):
            return super().best(hidden, k)
        probs, columns = softmax_over(self.rows, hidden).topk(k)
        return probs, self.hot[columns]
