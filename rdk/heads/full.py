"""The baseline: softmax(W h)."""

from torch import Tensor

from rdk.heads.head import BuiltIn


class FullHead(BuiltIn):
    @property
    def bytes_per_step(self) -> int:
        return len(self.output) * self.output.row_bytes

    def distribution(self, hidden: Tensor) -> Tensor:
        return self.output.logits(hidden).softmax(-1)
