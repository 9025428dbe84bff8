"""A draft head's time from its sizes, in microseconds. The constants are fitted to an H100."""

from typing import NamedTuple

from rdk.evaluate.cards import Card
from rdk.heads.sketch.setting import Setting
from rdk.kernels import ALL_UP_TO


def own_head(card: Card, size: int, dim: int, bytes_each: float, rows: int, topk: int) -> float:
    """An engine's matmul. For a chain an argmax follows, and for a tree a softmax and a top-k."""
    launches, bytes_per_logit = (10, 12) if topk == 1 else (55 + size / 3000, 60)
    matmul = card.matmul(size * dim * bytes_each, size * dim, rows)
    return matmul + launches + rows * size * bytes_per_logit / card.reads


def boosted_head(
    card: Card, size: int, dim: int, setting: Setting, rows: int, topk: int, block: int = 0
) -> float:
    """Launches, a scan that is bound by its bytes or its sums, and each row's candidates and
    context. A chain skips most candidates, and the `block` steps of a block take turns."""
    sums = rows * 0.87 * size * (setting.rank + 300) / card.computes
    scan = max(setting.bytes(size, dim) / card.reads, sums)
    rescored = setting.candidates / (4 if topk == 1 and rows > ALL_UP_TO else 1)
    return 20 + scan + rows * (1.6 * rescored * dim / card.reads + 0.13) + 18 * block


class HeadTimes(NamedTuple):
    card: Card
    size: int
    dim: int
    bytes_each: float
    setting: Setting

    def sketch_pays(self, rows: int, top_only: bool) -> bool:
        exact = own_head(self.card, self.size, self.dim, self.bytes_each, rows, 1)
        return (
            boosted_head(self.card, self.size, self.dim, self.setting, rows, 2 - top_only)
            < exact - 5
        )
