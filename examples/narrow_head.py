"""A head of your own that takes a token map: it keeps the map's rows, and half of each row.

rdk compare out/example --head examples/narrow_head.py --size 10% --size 25%
"""

from torch import Tensor

import rdk


class NarrowHead(rdk.Head):
    uses_map = True
    hot: Tensor

    def __init__(self, weight: Tensor, hot: Tensor) -> None:
        super().__init__(weight)
        self.hot = hot.to(weight.device)
        self._kept = weight[self.hot, : self.dim // 2].contiguous()

    @classmethod
    def make(cls, materials: rdk.Materials) -> rdk.Head:
        return cls(materials.weight, materials.hot)

    @property
    def bytes_per_step(self) -> int:
        return 2 * self._kept.numel()

    def distribution(self, hidden: Tensor) -> Tensor:
        probs = self.logits(hidden[:, : self.dim // 2], self._kept).softmax(-1)
        return probs.new_zeros(len(hidden), self.vocab_size).index_copy_(1, self.hot, probs)
