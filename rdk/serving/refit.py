"""One rank's part of a refit. While a server runs, this is done in a process on the host."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.heads.boosted.numbers import Numbers
from rdk.heads.boosted.scored import Scored, likeliest
from rdk.heads.sketch.fit import FittedSketch, row_moments
from rdk.heads.sketch.quick import quick_fit
from rdk.heads.sketch.restored_layer import RestoredLayer
from rdk.heads.sketch.sketch_head import SketchHead, operands_of
from rdk.linear import linear
from rdk.output_layer import OutputLayer
from rdk.serving.tap import Lessons
from rdk.stats.moments import Moments
from rdk.stats.reservoir import Reservoir

_FEWEST = 16  # lessons to fit on, and to measure on
_MANY = 3072  # states. With fewer, a sketch needs all the rank that there is room for
_ENOUGH = 0.998  # of the top tokens
_SMALLER = 0.005  # of the top tokens, which a sketch may lose for being twice as quick
_AT_ONCE = 256  # states


class Scores(NamedTuple):
    """What one rank's rows make of the lessons."""

    is_new: bool  # whether there is a new sketch
    best: Tensor  # [held out]: the highest exact logit
    found: Tensor  # bool [2, held out]: whether the old and the new sketch score that token
    logits: Tensor  # [labelled, n]: the new sketch's likeliest
    ids: Tensor


class Verdict(NamedTuple):
    """Each part is judged on held-out lessons, and one that measured worse is not taken."""

    takes_sketch: bool
    numbers: Numbers | None
    agreement: float  # with the exact head: what the sketch that serves can be expected to reach
    summary: str


class Refitter:
    def __init__(self, layer: OutputLayer, sampled: bool, ranks: tuple[int, int]) -> None:
        """It never talks to another process. `sampled` says whether the drafts are. `ranks` are
        the sketch's: that for which the head has room, and that for many states."""
        self._layer, self._sampled, self._ranks = _alone(layer), sampled, ranks
        self._labelled: Lessons = {}
        self._allowance = 0.0

    @cached_property
    def _rows(self) -> Moments:
        return row_moments(self._layer)

    def fit(
        self, batches: list[Lessons], old: FittedSketch, numbers: Numbers | None
    ) -> tuple[FittedSketch | None, Scores]:
        """There is no new sketch if the old one leaves nothing to gain."""
        layer, lessons = with_offset(self._layer, numbers), _usable(batches)
        hidden, held_out = lessons.pop("hidden").to(layer.device, layer.dtype), lessons["held_out"]
        if min(held_out.sum(), (~held_out).sum()) < _FEWEST:
            raise RdkError(f"{len(hidden):,} usable states are too few to fit on and to measure on")
        labelled = lessons["ids"] >= 0
        self._labelled = {name: column[labelled] for name, column in lessons.items()}
        setting = old.setting._replace(rank=self._ranks[len(hidden) >= _MANY])
        self._allowance = _SMALLER * (setting.rank < old.setting.rank)

        best, wanted = _exact_top(layer, trials := hidden[held_out])
        before = after = _finds(head := SketchHead(layer, old), trials, wanted)
        new = None
        if self._allowance or before.float().mean() < _ENOUGH:
            tokens = lessons["ids"][labelled & ~held_out].long()
            new = quick_fit(layer, hidden[~held_out], tokens, setting, self._rows).map(Tensor.cpu)
            after = _finds(head := SketchHead(layer, new), trials, wanted)
        scored = _likeliest(head, hidden[labelled & bool(numbers)])
        return new, Scores(new is not None, best, torch.stack([before, after]), *scored)

    def arranged(self, fitted: FittedSketch, numbers: Numbers | None) -> list[Tensor]:
        """For `SketchHead.take`."""
        return operands_of(with_offset(self._layer, numbers), fitted, self._ranks[0]).tensors()

    def judge(self, ranks: list[Scores], old: Numbers | None) -> Verdict:
        """Of the last `fit`, from every rank's scores."""
        winner = torch.stack([own.best for own in ranks]).argmax(0)
        found = torch.stack([own.found for own in ranks]).take_along_dim(winner[None, None], 0)[0]
        before, after = found.float().mean(1).tolist()
        summary = (
            f"on {len(winner):,} states the old sketch finds {before:.1%}, the new {after:.1%}"
        )
        numbers, remark = (None, "") if old is None else self._numbers(ranks, old)
        is_new = any(own.is_new for own in ranks)
        takes = is_new and after >= before - self._allowance
        surely = (after if takes else before) - 3 / len(winner)  # few states prove little
        return Verdict(takes, numbers, surely, summary + remark)

    def _numbers(self, ranks: list[Scores], old: Numbers) -> tuple[Numbers, str]:
        """The new ones, unless they get fewer held-out drafts right, and a remark for the log."""
        lessons, foreign = self._labelled, self._layer.foreign.float()
        held_out, chosen = lessons["held_out"], lessons["ids"][:, None]
        if min(held_out.sum(), (~held_out).sum()) < _FEWEST:
            return old, ""
        logits = torch.cat([own.logits for own in ranks], 1)
        logits, ids = likeliest(logits, torch.cat([own.ids for own in ranks], 1), logits.shape[1])
        columns = lessons | {"key": chosen, "ids": chosen, "probs": torch.ones(chosen.shape)}

        def scored(rows: Tensor) -> Scored:
            own = Reservoir(len(rows), {name: column[rows] for name, column in columns.items()})
            return Scored(own, logits[rows], ids[rows], foreign, old.offset)

        new, trials = scored(~held_out).fit(1, old.weights is not None), scored(held_out)
        # The engine applies each request's temperature to drafts that it samples, as to the target.
        new = replace(new, scale=1.0) if self._sampled else new
        before, after = (int((trials.drafts(x) == chosen[held_out, 0]).sum()) for x in (old, new))
        remark = f"; the old weights get {before:,} drafts right, the new {after:,}"
        return new if after >= before else old, remark


def with_offset(layer: OutputLayer, numbers: Numbers | None) -> OutputLayer:
    if numbers is not None and isinstance(layer, RestoredLayer) and layer.offset != numbers.offset:
        return replace(layer, offset=numbers.offset)
    return layer


def _alone(layer: OutputLayer) -> OutputLayer:
    shard = None if layer.shard is None else replace(layer.shard, gather=torch.clone)
    return replace(
        layer, shard=shard, target=None if layer.target is None else _alone(layer.target)
    )


def _usable(batches: list[Lessons]) -> Lessons:
    names = ("hidden", "ids", "matches", "evidence", "held_out")
    lessons = {name: torch.cat([batch[name] for batch in batches]) for name in names}
    usable = lessons["hidden"].isfinite().all(1) & lessons["hidden"].any(1)
    return {name: column[usable] for name, column in lessons.items()}


def _exact_top(layer: OutputLayer, states: Tensor) -> tuple[Tensor, Tensor]:
    """Each state's highest logit and its token, in one pass over the rows."""
    states, start, tops = states.float(), 0, []
    for rows in layer.chunks():
        best, row = linear(states, rows).max(1)
        if isinstance(layer, RestoredLayer) and start >= len(layer.weight):
            best += layer.offset
        tops.append((best, row + start))
        start += len(rows)
    best, row = (torch.stack(part).cpu() for part in zip(*tops, strict=True))
    best, chunk = best.max(0)
    return best, layer.tokens[row.gather(0, chunk[None])[0]]


def _finds(head: SketchHead, states: Tensor, wanted: Tensor) -> Tensor:
    """bool: whether it scores the wanted token, and does not skip it."""
    parts = [head.step.score(rows, top_only=True) for rows in states.split(_AT_ONCE)]
    logits, ids = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    return ((ids == wanted[:, None]) & logits.isfinite()).any(1)


def _likeliest(head: SketchHead, states: Tensor) -> tuple[Tensor, Tensor]:
    if not len(states):
        return torch.empty(0), torch.empty(0)
    scored = (head.step.score(rows) for rows in states.split(_AT_ONCE))
    parts = [likeliest(head.shaping(x), ids, head.step.operands.reach) for x, ids in scored]
    logits, ids = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    return logits.nan_to_num().clamp(-1e4, 1e4), ids
