"""Choosing a sketch's rank, hot rows and candidates on held-out states."""

import functools
import itertools
import warnings

from torch import Tensor

from rdk.errors import RdkWarning
from rdk.heads.base import top_tokens
from rdk.heads.full import FullHead
from rdk.heads.sketch.fit import SketchFitter
from rdk.heads.sketch.head import SketchHead, sketch_bytes
from rdk.heads.sketch.storage import Fitted
from rdk.kernels.operands import RANK_STEP
from rdk.progress import Progress, silent
from rdk.stats.moments import Moments

BUDGET = 0.125  # of the full head's bytes
MISSES = 0.002  # of the full head's top tokens that a sketch may miss
_SHAPES = ((256, 64), (512, 128), (1024, 256))  # hot rows, candidates


def choose_sketch(
    weight: Tensor, states: Moments, ranking: Tensor, held_out: Tensor, progress: Progress = silent
) -> Fitted:
    """The cheapest setting that misses few enough; failing that, the best within the budget."""
    fit = functools.lru_cache(maxsize=4)(SketchFitter(weight, states).fit)
    wanted = top_tokens(FullHead(weight), held_out)
    settings = _settings(*weight.shape)
    best: tuple[float, Fitted] | None = None
    for done, (rank, hot, candidates) in enumerate(settings):
        progress("Choosing the sketch", done, len(settings))
        fitted = Fitted(fit(rank), ranking[:hot].clone(), candidates)
        drafted = top_tokens(SketchHead(weight, fitted, fused=False), held_out)
        misses = _share_worse(weight, held_out, drafted, wanted)
        if best is None or misses < best[0]:
            best = misses, fitted
        if misses <= MISSES:
            break
    progress("Choosing the sketch", len(settings), len(settings))
    assert best is not None
    if best[0] > 10 * MISSES:
        message = f"the best sketch misses {best[0]:.1%} of the full head's top tokens"
        warnings.warn(message, RdkWarning, stacklevel=2)
    return best[1]


def _share_worse(weight: Tensor, hidden: Tensor, drafted: Tensor, wanted: Tensor) -> float:
    """A different token is no miss if its logit is as high: 16-bit logits often tie."""
    differ = drafted != wanted
    gap = weight[wanted[differ]].float() - weight[drafted[differ]].float()
    return int(((gap * hidden[differ.to(hidden.device)].to(gap)).sum(1) > 0).sum()) / len(hidden)


def _settings(size: int, dim: int) -> list[tuple[int, int, int]]:
    """(rank, hot rows, candidates), the cheapest first."""
    ranks = {RANK_STEP * max(1, round(dim * part / 16 / RANK_STEP)) for part in range(2, 17)}
    most = max(1 << (size // 32).bit_length() >> 1, 16)  # a small vocabulary gets fewer rows
    shapes = {(min(hot, most, size), min(candidates, most)) for hot, candidates in _SHAPES}
    settings = [(rank, *shape) for rank, shape in itertools.product(ranks, shapes)]
    # For a head of toy size, nothing is within the budget, and it does not matter.
    within = [s for s in settings if sketch_bytes(size, dim, *s) <= BUDGET * 2 * size * dim]
    return sorted(within or settings, key=lambda setting: sketch_bytes(size, dim, *setting))
