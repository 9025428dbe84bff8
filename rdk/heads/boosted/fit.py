"""Fitting the boosted head's numbers to the target's choices. docs/boosted.md has the method."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rdk.heads.boosted.bridge import Regression
from rdk.heads.boosted.numbers import Additions, Boost, Numbers, Variant
from rdk.heads.boosted.scored import COLUMNS, GREEDY, Scored, likeliest, minimise, teacher_for
from rdk.heads.full import FullHead
from rdk.heads.head import top_tokens
from rdk.heads.sketch.fit import FittedSketch
from rdk.heads.sketch.restored_layer import RestoredLayer
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.heads.sketch.tune import widened
from rdk.output_layer import OutputLayer
from rdk.progress import Progress, silent
from rdk.stats.calibration import Calibration
from rdk.stats.reservoir import Reservoir

_STAGE = "Fitting the boosted head"


@dataclass(frozen=True)
class FittedBoost:
    boost: Boost
    restored: tuple[Tensor, FittedSketch] | None  # the bridge, and the sketch of all rows
    hits: dict[Additions, Tensor]  # bool: in which trials each variant drafted the target's token


def fit_boost(
    output: OutputLayer, sketch: FittedSketch, calibration: Calibration, progress: Progress = silent
) -> FittedBoost:
    """Fit each addition, and keep those that draft better on held-out text."""
    heads: dict[Additions, SketchHead] = {"": SketchHead(output, sketch, fused=False)}
    lessons, trials, restored = calibration.lessons, calibration.trials, None
    if output.target is not None and output.foreign.any():
        layer = _restore(output, output.target, lessons)
        restored = layer.bridge, widened(sketch, layer, calibration.fit)
        heads["restored"] = SketchHead(layer, restored[1], fused=False)

    wanted = trials["ids"][:, 0].cpu()
    full = int((output.tokens[top_tokens(FullHead(output), trials["hidden"])] == wanted).sum())
    hits: dict[Additions, Tensor] = {}
    variants: dict[Additions, Variant] = {}
    for done, (rows, head) in enumerate(heads.items()):
        progress(_STAGE, done, len(heads))
        learn, check = _scored(head, lessons), _scored(head, trials)
        with_context: Additions = "restored+context" if rows else "context"
        for name in (rows, with_context):
            fits = (learn.fit(t, name == with_context) if name else Numbers() for t in (GREEDY, 1))
            greedy, sampled = fits
            hits[name] = check.drafts(greedy) == wanted
            retention = 100 * int(hits[name].sum()) / full if full else None
            variants[name] = Variant(greedy, sampled, head.bytes_per_step, retention)

    progress(_STAGE, len(heads), len(heads))
    kept: Additions = "context" if _pays(hits["context"], hits[""]) else ""
    with_rows: Additions = "restored+context" if kept else "restored"
    if restored and _pays(hits[with_rows], hits[kept]):
        kept = with_rows
    return FittedBoost(Boost(kept, len(trials), variants), restored, hits)


def _pays(new: Tensor, old: Tensor) -> bool:
    """Whether the positions won outnumber those lost by two standard deviations of chance."""
    won, lost = int((new & ~old).sum()), int((old & ~new).sum())
    return won > lost and (won - lost) ** 2 > 4 * (won + lost)


def _restore(output: OutputLayer, target: OutputLayer, lessons: Reservoir) -> RestoredLayer:
    """The regression explains only a part of the rows, so its logits need a gain and an offset."""
    regression = Regression(output, target)
    layer, own = RestoredLayer.joining(output, target, regression.bridge(), 0), len(output)
    counts = [min(COLUMNS // 2, rows) for rows in (own, len(layer) - own)]

    def best_of_both(hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits = layer.logits(hidden) - hidden.float() @ regression.mean.float()[:, None]
        ours, theirs = logits[:, :own].topk(counts[0]), logits[:, own:].topk(counts[1])
        rows = torch.cat([ours.indices, theirs.indices + own], 1)
        return torch.cat([ours.values, theirs.values], 1), rows

    logits, rows = _over(best_of_both, lessons, output)
    teacher = teacher_for(lessons, layer.tokens[rows], GREEDY)

    def scores(x: Tensor) -> Tensor:
        return x[0].exp() * logits.where(rows < own, x[1].exp() * logits + x[2])

    _, gain, offset = minimise(scores, teacher, 3)
    return replace(layer, bridge=regression.bridge(float(gain.exp())), offset=float(offset))


def _scored(head: SketchHead, lessons: Reservoir) -> Scored:
    def best(hidden: Tensor) -> tuple[Tensor, Tensor]:
        return likeliest(*head.score(hidden), head.step.operands.reach)

    layer = head.output
    offset = layer.offset if isinstance(layer, RestoredLayer) else 0
    return Scored(lessons, *_over(best, lessons, layer), layer.foreign.float(), offset)


def _over(
    pick: Callable[[Tensor], tuple[Tensor, Tensor]], lessons: Reservoir, layer: OutputLayer
) -> tuple[Tensor, Tensor]:
    parts = [pick(rows.to(layer.device, layer.dtype)) for rows in lessons["hidden"].split(256)]
    logits, ids = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    return logits.nan_to_num().clamp(-1e4, 1e4), ids
