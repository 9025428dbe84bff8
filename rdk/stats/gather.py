"""The pass over calibration text. Its memory does not grow with the text."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from rdk.corpus.passage import Passage
from rdk.errors import RdkError
from rdk.models.causal import CausalLM
from rdk.models.drafter import Drafter
from rdk.stats.moments import Moments
from rdk.stats.reservoir import Reservoir
from rdk.stats.statistics import Statistics

HELD_OUT_STATES = 16384


@dataclass(frozen=True)
class HeldOut:
    """Positions that nothing is fitted on, to choose settings and to measure."""

    hidden: Tensor  # [N, d]: the drafter's states, or with no drafter the target's
    best: Tensor  # [N]: the target's most likely token there


@dataclass(frozen=True)
class Gathered:
    fit: Statistics  # without the held-out passages
    whole: Statistics
    held_out: HeldOut


def gather(target: CausalLM, drafter: Drafter | None, batches: Iterable[list[Passage]]) -> Gathered:
    size = target.config.vocab_size
    parts = dict.fromkeys([False, True], Statistics(torch.zeros(size, dtype=torch.long)))
    reservoir = Reservoir(HELD_OUT_STATES)
    for batch in batches:
        own = [passage.hidden for passage in batch]
        drafts = drafter.states([p.ids for p in batch], own) if drafter else [h[None] for h in own]
        for held_out in {passage.held_out for passage in batch}:
            part = [(p, states) for p, states in zip(batch, drafts, strict=True) if p.held_out == held_out]
            probs, best = _target_moments(target, torch.cat([p.hidden[p.scored] for p, _ in part]))
            states = torch.cat([states[:, p.scored] for p, states in part], 1)  # [depths, N, d]
            reached = states.isfinite().all(-1)
            parts[held_out] += Statistics(
                torch.bincount(torch.cat([p.tokens for p, _ in part]), minlength=size),
                probs,
                Moments.of(states[reached], outer=True) if drafter else Moments.empty(),
            )
            if held_out:
                reservoir.add(states[reached], best.expand_as(reached)[reached])

    fit, whole = parts[False].cpu(), (parts[False] + parts[True]).cpu()
    if not whole.target.mean.isfinite().all():
        raise RdkError(f"{target.name} overflowed in {target.model.dtype}: try another --dtype")
    sample = reservoir.sample()
    if not sample or not len(sample[0]) or (drafter and fit.drafter.count < 2):
        raise RdkError("too little text to fit on some and measure on the rest")
    return Gathered(fit, whole, HeldOut(*sample))


def _target_moments(target: CausalLM, hidden: Tensor) -> tuple[Moments, Tensor]:
    """The moments of the next-token probabilities at [N, d] states, and the best token at each."""
    moments, best = Moments.empty(), []
    for rows in hidden.split(64 if hidden.is_cpu else 1024):
        logits = target.logits(rows)
        best.append(logits.argmax(-1))
        moments += Moments.of(logits.softmax(-1, dtype=torch.float64))
    return moments, torch.cat(best)
