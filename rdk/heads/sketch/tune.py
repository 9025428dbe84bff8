"""Choosing a sketch's rank, hot rows and candidates on held-out states."""

import functools
import itertools
import warnings

from torch import Tensor

from rdk.errors import RdkWarning
from rdk.heads.full import FullHead
from rdk.heads.head import top_tokens
from rdk.heads.sketch.fit import FittedSketch, SketchFitter
from rdk.heads.sketch.setting import Setting, rank_near, shapes
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.maps.select import ranking, scores
from rdk.output_layer import OutputLayer
from rdk.progress import Progress, silent
from rdk.stats.calibration import Calibration
from rdk.stats.statistics import Statistics

BUDGET = 0.125  # of the full head's bytes
MISSES = 0.002  # of the full head's top tokens that a sketch may miss


def fit_sketch(
    output: OutputLayer, calibration: Calibration, progress: Progress = silent
) -> FittedSketch:
    """The cheapest setting that misses few enough; failing that, the best within the budget."""
    fit = functools.lru_cache(maxsize=4)(SketchFitter(output, calibration.fit.drafter).fit)
    order, held_out = hot_order(calibration.fit, output), calibration.held_out["hidden"]
    wanted, tried = output.tokens[top_tokens(FullHead(output), held_out)], []
    for done, (rank, hot, candidates) in enumerate(choices := settings(len(output), output.dim)):
        progress("Choosing the sketch", done, len(choices))
        fitted = FittedSketch(fit(rank), order[:hot].clone(), candidates)
        tried.append((_misses(SketchHead(output, fitted, fused=False), held_out, wanted), fitted))
        tried = [min(tried, key=lambda pair: pair[0])]
        if tried[0][0] <= MISSES:
            break
    progress("Choosing the sketch", len(choices), len(choices))
    misses, fitted = tried[0]
    if misses > 10 * MISSES:
        message = f"the best sketch misses {misses:.1%} of the full head's top tokens"
        warnings.warn(message, RdkWarning, stacklevel=2)
    return fitted


def widened(own: FittedSketch, output: OutputLayer, statistics: Statistics) -> FittedSketch:
    """For a layer with restored rows: the rank that the drafter's own rows needed, and the most hot
    rows and candidates, as those now have rivals."""
    hot, candidates = widest_shape(output)
    sketch = SketchFitter(output, statistics.drafter).fit(own.setting.rank)
    return FittedSketch(sketch, hot_order(statistics, output)[:hot].clone(), candidates)


def hot_order(statistics: Statistics, output: OutputLayer) -> Tensor:
    """The drafter's own rows, the likeliest first."""
    return ranking(scores(statistics, "blend")[output.tokens[: len(output.weight)]])


def settings(size: int, dim: int) -> list[Setting]:
    """The cheapest first."""
    ranks = {rank_near(part / 16, dim) for part in range(2, 17)}
    every = [Setting(rank, *shape) for rank, shape in itertools.product(ranks, shapes(size))]
    # For a head of toy size, nothing is within the budget, and it does not matter.
    within = [setting for setting in every if setting.bytes(size, dim) <= BUDGET * 2 * size * dim]
    return sorted(within or every, key=lambda setting: setting.bytes(size, dim))


def widest_shape(output: OutputLayer) -> tuple[int, int]:
    """The most hot rows and candidates that a sketch of this layer gets."""
    return max(shapes(len(output)))


def _misses(head: SketchHead, hidden: Tensor, wanted: Tensor) -> float:
    """The share of the wanted tokens that go unscored. It stops once they are surely too many."""
    missed = seen = 0
    for states, tokens in zip(hidden.split(512), wanted.split(512), strict=True):
        ids = head.score(states.to(head.output.device))[1]
        missed += int((ids != tokens.to(ids.device)[:, None]).all(1).sum())
        seen += len(states)
        if missed > max(MISSES * len(hidden), 100):
            break
    return missed / seen
