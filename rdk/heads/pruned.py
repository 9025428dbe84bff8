"""A token map (FR-Spec, arXiv 2502.14856): softmax over the hot rows, and zero elsewhere."""

from torch import Tensor

from rdk.heads.head import BuiltIn, spread, top
from rdk.output_layer import OutputLayer


class HotRowsHead(BuiltIn):
    """What the heads share that read only a map's rows."""

    uses_map = True
    hot: Tensor

    def __init__(self, output: OutputLayer, hot: Tensor) -> None:
        super().__init__(output)
        self.hot = hot.to(output.device)
        self.rows = output.stored_rows(hot)

    @property
    def bytes_per_step(self) -> int:
        return len(self.rows) * self.output.row_bytes

    def hot_probs(self, hidden: Tensor) -> Tensor:
        return self.logits(hidden, self.rows).softmax(-1)


class PrunedHead(HotRowsHead):
    takes = ("hot",)

    def distribution(self, hidden: Tensor) -> Tensor:
        return spread(self.hot_probs(hidden), self.hot, self.vocab_size)

    def best(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if k > len(self.hot):
            return super().best(hidden, k)
        probs, columns = top(self.hot_probs(hidden), k)
        return probs, self.hot[columns]
