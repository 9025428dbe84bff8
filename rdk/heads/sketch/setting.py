"""A sketch's sizes. `rdk estimate` reads them without torch."""

from typing import NamedTuple

from rdk.kernels import RANK_STEP, rank_step

_RANK = 0.45  # of d: what a fit to few states needs at each width in docs/speed.md
_SHAPES = ((256, 64), (512, 128), (1024, 256))  # hot rows, candidates


class Setting(NamedTuple):
    rank: int
    hot: int
    candidates: int

    def bytes(self, rows: int, dim: int) -> int:
        """What a step reads."""
        scanned = rows * (self.rank // 4 + 4)  # 2-bit codes, and a 16-bit scale and bias
        return scanned + 2 * dim * sum(self) + 4 * self.rank + 8 * self.hot


def rank_near(share: float, dim: int) -> int:
    step = RANK_STEP if dim <= 1024 else 2 * RANK_STEP  # the scan is fastest with the larger one
    return step * max(1, round(share * dim / step))


def safe_rank(dim: int) -> int:
    """It fits into the room of `full_rank`."""
    step = rank_step(full_rank(dim))
    return -(-rank_near(_RANK, dim) // step) * step


def full_rank(dim: int) -> int:
    """What a fit needs that has seen no states."""
    return -(-dim // RANK_STEP) * RANK_STEP


def shapes(size: int) -> set[tuple[int, int]]:
    most = max(1 << (size // 32).bit_length() >> 1, 16)  # a small vocabulary gets fewer rows
    return {(min(hot, most, size), min(candidates, most)) for hot, candidates in _SHAPES}
