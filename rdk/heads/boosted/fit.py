"""Fitting the boosted head's numbers to the target's choices. docs/boosted.md has the method."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rdk.heads.boosted.bridge import Regression
from rdk.heads.boosted.numbers import LIMIT, Additions, Boost, Numbers, Variant
from rdk.heads.full import FullHead
from rdk.heads.head import top_tokens
from rdk.heads.sketch.fit import FittedSketch
from rdk.heads.sketch.restored_layer import RestoredLayer
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.heads.sketch.tune import widened
from rdk.kernels import reference
from rdk.kernels.context import Matches
from rdk.output_layer import OutputLayer
from rdk.progress import Progress, silent
from rdk.stats.calibration import Calibration
from rdk.stats.reservoir import Reservoir

_STAGE = "Fitting the boosted head"
_GREEDY = 0.3  # the temperature that stands in for greedy decoding, which has no gradient
_COLUMNS = 64  # of a state's likeliest tokens, among which the numbers are fitted


@dataclass(frozen=True)
class FittedBoost:
    boost: Boost
    restored: tuple[Tensor, FittedSketch] | None  # the bridge, and the sketch of all rows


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
        learn, check = _Scored.of(head, lessons), _Scored.of(head, trials)
        with_context: Additions = "restored+context" if rows else "context"
        for name in (rows, with_context):
            fits = (learn.fit(t, name == with_context) if name else Numbers() for t in (_GREEDY, 1))
            greedy, sampled = fits
            hits[name] = check.drafts(greedy) == wanted
            retention = 100 * int(hits[name].sum()) / full if full else None
            variants[name] = Variant(greedy, sampled, head.bytes_per_step, retention)

    progress(_STAGE, len(heads), len(heads))
    kept: Additions = "context" if _pays(hits["context"], hits[""]) else ""
    with_rows: Additions = "restored+context" if kept else "restored"
    if restored and _pays(hits[with_rows], hits[kept]):
        kept = with_rows
    return FittedBoost(Boost(kept, len(trials), variants), restored)


def _pays(new: Tensor, old: Tensor) -> bool:
    """Whether the positions won outnumber those lost by two standard deviations of chance."""
    won, lost = int((new & ~old).sum()), int((old & ~new).sum())
    return won > lost and (won - lost) ** 2 > 4 * (won + lost)


def _restore(output: OutputLayer, target: OutputLayer, lessons: Reservoir) -> RestoredLayer:
    """The regression explains only a part of the rows, so its logits need a gain and an offset."""
    regression = Regression(output, target)
    layer, own = RestoredLayer.joining(output, target, regression.bridge(), 0), len(output)
    counts = [min(_COLUMNS // 2, rows) for rows in (own, len(layer) - own)]

    def likeliest(hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits = layer.logits(hidden) - hidden.float() @ regression.mean.float()[:, None]
        ours, theirs = logits[:, :own].topk(counts[0]), logits[:, own:].topk(counts[1])
        rows = torch.cat([ours.indices, theirs.indices + own], 1)
        return torch.cat([ours.values, theirs.values], 1), rows

    logits, rows = _over(likeliest, lessons, output)
    teacher = _teacher(lessons, layer.tokens[rows], _GREEDY)

    def scores(x: Tensor) -> Tensor:
        return x[0].exp() * logits.where(rows < own, x[1].exp() * logits + x[2])

    _, gain, offset = _minimise(scores, teacher, 3)
    return replace(layer, bridge=regression.bridge(float(gain.exp())), offset=float(offset))


@dataclass(frozen=True)
class _Scored:
    """What a sketch makes of some lessons, on the CPU."""

    lessons: Reservoir
    logits: Tensor
    ids: Tensor
    foreign: Tensor
    offset: float  # that is in the logits already

    @staticmethod
    def of(head: SketchHead, lessons: Reservoir) -> "_Scored":
        def likeliest(hidden: Tensor) -> tuple[Tensor, Tensor]:
            logits, ids = head.score(hidden)
            best = logits.topk(min(_COLUMNS, head.step.operands.reach))
            return best.values, ids.gather(1, best.indices)

        layer = head.output
        offset = layer.offset if isinstance(layer, RestoredLayer) else 0
        return _Scored(lessons, *_over(likeliest, lessons, layer), layer.foreign.float(), offset)

    def fit(self, temperature: float, with_context: bool) -> Numbers:
        def scores(x: Tensor) -> tuple[Tensor, Tensor]:
            return self._scores(x[0].exp(), x[1], x[2:])

        size = 2 + 7 * with_context
        logits, ids = scores(torch.zeros(size))
        teacher = _teacher(self.lessons, ids, temperature) * logits.isfinite()
        x = _minimise(lambda x: scores(x)[0], teacher, size)
        x[0], x[1] = x[0].exp().clamp(min=1 / LIMIT), x[1] + self.offset
        scale, offset, *weights = (round(value, 4) for value in x.clamp(-LIMIT, LIMIT).tolist())
        return Numbers(scale, offset, weights or None)

    def drafts(self, numbers: Numbers) -> Tensor:
        x = torch.tensor([numbers.scale, numbers.offset - self.offset, *(numbers.weights or ())])
        logits, ids = self._scores(x[0], x[1], x[2:])
        return ids.gather(1, logits.argmax(1, keepdim=True))[:, 0]

    def _scores(self, scale: Tensor, shift: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits + shift * self.foreign[self.ids]
        if not len(weights):
            return scale * logits.log_softmax(1), self.ids
        matches = Matches(self.lessons["matches"].cpu(), self.lessons["evidence"].cpu())
        numbers = torch.cat([scale[None], weights])
        return reference.mix(logits, self.ids, matches, self.foreign, numbers)


def _over(
    pick: Callable[[Tensor], tuple[Tensor, Tensor]], lessons: Reservoir, layer: OutputLayer
) -> tuple[Tensor, Tensor]:
    parts = [pick(rows.to(layer.device, layer.dtype)) for rows in lessons["hidden"].split(256)]
    logits, ids = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    return logits.nan_to_num().clamp(-1e4, 1e4), ids


def _teacher(lessons: Reservoir, ids: Tensor, temperature: float) -> Tensor:
    """The target's probability, at this temperature, of each of these [N, n] tokens."""
    probs = (lessons["probs"].cpu().log() / temperature).softmax(1)
    return ((ids[:, :, None] == lessons["ids"].cpu()[:, None]) * probs[:, None]).sum(2)


@torch.enable_grad()
def _minimise(scores: Callable[[Tensor], Tensor], teacher: Tensor, size: int) -> Tensor:
    """The numbers with the least cross-entropy. A weak prior holds them near 0, or no change."""
    x = torch.zeros(size, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [x], max_iter=50, tolerance_change=1e-5, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        surprise = -(teacher * scores(x).log_softmax(1).where(teacher > 0, 0)).sum()
        total = (surprise + x.square().sum() / 2) / len(teacher)
        total.backward()
        return total.detach()

    optimiser.step(loss)
    return x.detach().nan_to_num()
