"""A draft head's time from its sizes, in microseconds. The constants are fitted to an H200."""

from rdk.evaluate.cards import Card
from rdk.heads.sketch.setting import Setting
from rdk.kernels import ALL_UP_TO

_FAST = 1.25  # cuBLAS on a head, over a card's `computes`
_GAIN = 5  # microseconds that a sketch must save, to make up for the top tokens that it misses


def _matmul(card: Card, size: int, dim: int, bytes_each: float, rows: int) -> float:
    return card.matmul(size * dim * bytes_each, size * dim / _FAST, rows)


def own_head(card: Card, size: int, dim: int, bytes_each: float, rows: int, topk: int) -> float:
    """An engine's matmul. For a chain an argmax follows, and for a tree a softmax and a top-k."""
    launches, bytes_per_logit = (8 + size / 6000, 6) if topk == 1 else (55 + size / 3000, 60)
    logits = rows * size * bytes_per_logit / card.reads
    return _matmul(card, size, dim, bytes_each, rows) + launches + logits


def exact_head(card: Card, size: int, dim: int, bytes_each: float, rows: int) -> float:
    """RDK's: the same matmul, and one pass over its logits."""
    return _matmul(card, size, dim, bytes_each, rows) + 7 + rows * size * 4 / card.reads


def sketch_head(
    card: Card, size: int, dim: int, setting: Setting, rows: int, top_only: bool
) -> float:
    """Launches, a scan that is bound by its bytes or its sums, and each row's candidates, of which
    a chain skips most."""
    sums = rows * 0.87 * size * (setting.rank + 300) / card.computes
    scan = max(setting.bytes(size, dim) / card.reads, sums)
    rescored = setting.candidates / (4 if top_only and rows > ALL_UP_TO else 1)
    return 20 + scan + rows * (1.6 * rescored * dim / card.reads + 0.1)


def sketch_pays(
    card: Card, size: int, dim: int, bytes_each: float, setting: Setting, rows: int, top_only: bool
) -> bool:
    exact = exact_head(card, size, dim, bytes_each, rows)
    return sketch_head(card, size, dim, setting, rows, top_only) < exact - _GAIN


def served_head(
    card: Card,
    size: int,
    dim: int,
    bytes_each: float,
    setting: Setting,
    rows: int,
    topk: int,
    block: int = 0,
) -> float:
    """The faster of the two, with the context and the tap. A `block`'s steps take turns."""
    head = exact_head(card, size, dim, bytes_each, rows)
    if sketch_pays(card, size, dim, bytes_each, setting, rows, topk == 1):
        head = sketch_head(card, size, dim, setting, rows, topk == 1)
    return head + 10 + 0.03 * rows + 3 * block
