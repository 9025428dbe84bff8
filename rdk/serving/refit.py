"""One refit of a serving head on its latest lessons. It runs beside the scheduler, on all ranks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.errors import RdkError, first_line
from rdk.heads.boosted.boosted_head import BoostedHead
from rdk.heads.boosted.numbers import Numbers
from rdk.heads.boosted.scored import Scored, likeliest
from rdk.heads.sketch.fit import FittedSketch
from rdk.heads.sketch.quick import quick_fit
from rdk.heads.sketch.restored_layer import RestoredLayer
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.kernels.reference import Step
from rdk.output_layer import OutputLayer
from rdk.ranks import Ranks
from rdk.serving.room import ROWS
from rdk.serving.tap import Lessons
from rdk.stats.reservoir import Reservoir

Kept = TypeVar("Kept")
Shared = TypeVar("Shared")

_FEWEST = 16  # lessons to fit on, and to measure on


@dataclass(frozen=True)
class Refit:
    """What to serve from now on. Any part that measured worse is the old one."""

    output: OutputLayer
    fitted: FittedSketch
    step: Step
    numbers: Numbers | None
    is_new: bool  # in any part
    agreement: float  # with the exact head: what that sketch can be expected to reach
    summary: str


class _Local(NamedTuple):
    """What one rank's rows make of the lessons."""

    best: Tensor  # [held out]: the highest exact logit
    found: Tensor  # bool [2, held out]: whether the old and the new sketch score that token
    logits: Tensor  # [labelled, n]: the new sketch's likeliest
    ids: Tensor


def refit(
    head: SketchHead,
    batches: list[Lessons],
    ranks: Ranks,
    sampled: bool,
    pause: Callable[[], None] | None,
) -> Refit:
    """Raises on every rank if it fails on any."""
    layer, old = head.output, head.numbers if isinstance(head, BoostedHead) else None

    def fit() -> tuple[tuple[Lessons, FittedSketch], _Local]:
        lessons = _usable(batches)
        hidden, held_out, ids = lessons["hidden"], lessons["held_out"], lessons["ids"]
        if min(held_out.sum(), (~held_out).sum()) < _FEWEST:
            raise RdkError(f"{len(hidden):,} usable states are too few to fit on and to measure on")
        tokens = ids[~held_out & (ids >= 0)].long()
        fitted = quick_fit(layer, hidden[~held_out], tokens, head.setting, pause)
        step = head.step_for(layer, fitted)
        local = _measure(head, step, hidden[held_out], hidden[(ids >= 0) & bool(old)])
        return ({k: x[ids >= 0].cpu() for k, x in lessons.items() if k != "hidden"}, fitted), local

    kept, parts = _on_all(ranks, fit)
    labelled, fitted = kept
    winner = torch.stack([part.best for part in parts]).argmax(0)
    found = torch.stack([part.found for part in parts]).take_along_dim(winner[None, None], 0)[0]
    before, after = found.float().mean(1).tolist()
    summary = f"on {len(winner):,} states the old sketch finds {before:.1%}, the new {after:.1%}"
    fitted, numbers = fitted if after >= before else head.fitted, old

    if old is not None:
        _, chosen = _on_all(ranks, lambda: (None, _numbers(head, old, labelled, parts, sampled)))
        numbers, remark = chosen[0]  # the ranks must draft alike, to the last bit
        summary += remark
        layer = replace(layer, offset=numbers.offset) if isinstance(layer, RestoredLayer) else layer

    step = head.step
    if is_new := after >= before or numbers != old:
        step, _ = _on_all(ranks, lambda: (_prepared(head, layer, fitted), None))
    surely = max(before, after) - 3 / len(winner)  # few states prove little
    return Refit(layer, fitted, step, numbers, is_new, surely, summary)


def _on_all(ranks: Ranks, work: Callable[[], tuple[Kept, Shared]]) -> tuple[Kept, list[Shared]]:
    """`work` gives something to keep and something to share. A rank that fails still meets the
    others, who would else wait for it."""
    try:
        (kept, shared), error = work(), None
    except Exception as failure:
        error = f"{type(failure).__name__}: {first_line(failure)}"
    everyone = ranks.gather((error, None if error else shared))
    if errors := [error for error, _ in everyone if error]:
        raise RdkError(errors[0])
    return kept, [cast(Shared, part) for _, part in everyone]


def _usable(batches: list[Lessons]) -> Lessons:
    lessons = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    usable = lessons["hidden"].isfinite().all(1) & lessons["hidden"].any(1)
    return {name: column[usable] for name, column in lessons.items()}


def _measure(head: SketchHead, step: Step, held_out: Tensor, labelled: Tensor) -> _Local:
    tokens = step.operands.tokens

    def check(states: Tensor) -> tuple[Tensor, ...]:
        best, row = head.output.logits(states).max(1, keepdim=True)
        found = [
            (own.score(states, top_only=True)[1] == tokens[row]).any(1) for own in (head.step, step)
        ]
        return best[:, 0], torch.stack(found, 1)

    def score(states: Tensor) -> tuple[Tensor, ...]:
        logits, ids = step.score(states)
        logits, ids = likeliest(head.shaping(logits), ids, step.operands.reach)
        return logits.nan_to_num().clamp(-1e4, 1e4), ids

    def over(work: Callable[[Tensor], tuple[Tensor, ...]], states: Tensor) -> list[Tensor]:
        padded = F.pad(states, (0, 0, 0, ROWS - len(states) % ROWS))
        parts = [[x.cpu() for x in work(rows)] for rows in padded.split(ROWS)]
        return [torch.cat(column)[: len(states)] for column in zip(*parts, strict=True)]

    best, found = over(check, held_out)
    return _Local(best, found.T, *over(score, labelled))


def _numbers(
    head: SketchHead, old: Numbers, lessons: Lessons, parts: list[_Local], sampled: bool
) -> tuple[Numbers, str]:
    """The new ones, unless they get fewer held-out drafts right, and a remark for the log."""
    held_out, foreign = lessons["held_out"], head.output.foreign.float()
    if min(held_out.sum(), (~held_out).sum()) < _FEWEST:
        return old, ""
    logits = torch.cat([part.logits for part in parts], 1)
    logits, ids = likeliest(logits, torch.cat([part.ids for part in parts], 1), logits.shape[1])
    chosen = lessons["ids"][:, None]
    columns = lessons | {"key": chosen, "ids": chosen, "probs": torch.ones(chosen.shape)}

    def scored(rows: Tensor) -> Scored:
        own = Reservoir(len(rows), {name: column[rows] for name, column in columns.items()})
        return Scored(own, logits[rows], ids[rows], foreign, old.offset)

    new, trials = scored(~held_out).fit(1, head.takes_context), scored(held_out)
    # The engine applies each request's temperature to drafts that it samples. So did the target.
    new = replace(new, scale=1.0) if sampled else new
    before, after = (int((trials.drafts(own) == chosen[held_out, 0]).sum()) for own in (old, new))
    remark = f"; the old numbers get {before:,} drafts right, the new {after:,}"
    return new if after >= before else old, remark


def _prepared(head: SketchHead, layer: OutputLayer, fitted: FittedSketch) -> Step:
    # So that no later audit waits for a copy to the device.
    layer.logits(layer.rows(torch.zeros(ROWS, dtype=torch.long)))
    return head.step_for(layer, fitted)
