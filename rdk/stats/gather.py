"""The statistics of calibration text, a batch at a time. Memory does not grow with the text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from rdk.corpus.passage import Passage, Window
from rdk.models.causal import CausalLM
from rdk.models.drafter import Drafter
from rdk.stats import shingles
from rdk.stats.moments import Moments
from rdk.stats.sample import Sample
from rdk.stats.statistics import TOP_TOKENS, Statistics, nest, part, weighted

HELD_OUT_STATES = 16384


@dataclass(frozen=True)
class Gathered:
    fit: Statistics
    rest: Statistics  # of the held-out text, on which settings are chosen and measured
    # "hidden": the drafter's states, or with no drafter the target's. "ids" and "probs": the
    # target's top tokens there.
    held_out: Sample = field(default_factory=lambda: Sample(HELD_OUT_STATES))

    @staticmethod
    def empty(vocab_size: int) -> "Gathered":
        return Gathered(Statistics.empty(vocab_size), Statistics.empty(vocab_size))

    def __add__(self, other: "Gathered") -> "Gathered":
        return Gathered(
            self.fit + other.fit, self.rest + other.rest, self.held_out + other.held_out
        )

    def to_tensors(self) -> dict[str, Tensor]:
        parts = nest("fit", self.fit.to_tensors()) | nest("rest", self.rest.to_tensors())
        return parts | nest("held_out", self.held_out.columns)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        fit, rest = (Statistics.from_tensors(part(name, tensors)) for name in ("fit", "rest"))
        return cls(fit, rest, Sample(HELD_OUT_STATES, part("held_out", tensors)))


def gather(
    so_far: Gathered,
    target: CausalLM,
    drafter: Drafter | None,
    passages: Sequence[Passage],
    generator: torch.Generator,
) -> Gathered:
    """`so_far` with one batch added."""
    if drafter:
        drafts = drafter.states([w.ids for w, _ in passages], [s.features for _, s in passages])
    else:
        drafts = [states.hidden[None] for _, states in passages]
    for held_out, weight in sorted({(w.held_out, w.weight) for w, _ in passages}):
        chosen = [
            i for i, (w, _) in enumerate(passages) if (w.held_out, w.weight) == (held_out, weight)
        ]
        windows = [passages[i][0] for i in chosen]
        hidden = torch.cat([passages[i][1].hidden[passages[i][0].scored] for i in chosen])
        states = torch.cat(
            [drafts[i][:, passages[i][0].scored] for i in chosen], 1
        )  # [depths, N, d]
        reached = states.isfinite().all(-1)
        # Exponential keys: a row is then sampled in proportion to its weight.
        keys = torch.empty(reached.shape, dtype=torch.float64).exponential_(
            weight, generator=generator
        )
        keys = keys.to(hidden.device)

        wanted = torch.ones_like(reached[0]) if held_out else so_far.fit.tops.admits(keys[0])
        moments, tops = _target_probabilities(target, hidden, wanted)
        added = replace(
            _of_text(windows, len(so_far.fit.counts), hidden.device),
            target=moments * weight,
            drafter=Moments.joint(states[reached]) * weight if drafter else Moments.empty(),
        )
        added = replace(added, tops=added.tops.adding(key=keys[0, wanted], **tops))
        if held_out:
            there = {name: top[reached.nonzero()[:, 1]] for name, top in tops.items()}
            sample = so_far.held_out.adding(key=keys[reached], hidden=states[reached], **there)
            so_far = Gathered(so_far.fit, so_far.rest + added, sample)
        else:
            so_far = replace(so_far, fit=so_far.fit + added)
    return so_far


def _of_text(windows: Sequence[Window], vocab_size: int, device: torch.device) -> Statistics:
    counts = torch.bincount(torch.cat([window.tokens for window in windows]), minlength=vocab_size)
    runs = shingles.shingles(torch.cat([window.ids for window in windows]).to(device))
    return Statistics(weighted(counts, windows[0].weight), shingles=runs)


def _target_probabilities(
    target: CausalLM, hidden: Tensor, wanted: Tensor
) -> tuple[Moments, dict[str, Tensor]]:
    """The moments of the next-token probabilities at [N, d] states, and the wanted rows' tops."""
    step = 64 if hidden.is_cpu else 2048
    # Twice the model's width. The sums over steps are in float64 either way.
    precision = torch.float32 if hidden.element_size() == 2 else torch.float64
    moments, ids, probs = Moments.empty(), [], []
    for rows, marked in zip(hidden.split(step), wanted.split(step), strict=True):
        logits = target.logits(rows)
        distribution = logits.softmax(-1, dtype=precision)
        moments += Moments.of(distribution)
        index = marked.nonzero()
        best = logits[index[:, 0]].topk(min(TOP_TOKENS, logits.shape[1])).indices
        ids.append(best.int())
        probs.append(distribution[index, best].float())
    return moments, {"ids": torch.cat(ids), "probs": torch.cat(probs)}
