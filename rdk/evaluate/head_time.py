"""A draft head's time from its sizes, in microseconds. The constants are fitted to an H100."""

from rdk.evaluate.cards import Card
from rdk.heads.sketch.setting import Setting


def own_head(card: Card, size: int, dim: int, bytes_each: float, rows: int, topk: int) -> float:
    """An engine's matmul. For a chain an argmax follows, and for a tree a softmax and a top-k."""
    launches, bytes_per_logit = (10, 12) if topk == 1 else (55 + size / 3000, 60)
    matmul = card.matmul(size * dim * bytes_each, size * dim, rows)
    return matmul + launches + rows * size * bytes_per_logit / card.reads


def boosted_head(card: Card, size: int, dim: int, setting: Setting, rows: int) -> float:
    """The sketch's launches and bytes, and then what each row adds: a scan, its candidates' rows
    and its context."""
    scan = 1.15 * size * (setting.rank + 800) / card.computes
    rescore = 1.3 * setting.candidates * dim / card.reads
    return 22 + setting.bytes(size, dim) / card.reads + rows * (scan + rescore + 0.13)
