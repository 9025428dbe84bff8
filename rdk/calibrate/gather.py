"""The statistics of calibration text, a batch at a time. Memory does not grow with the text."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rdk.calibrate.passage import Passage, Window
from rdk.drafters.pair import Pair
from rdk.kernels import reference
from rdk.kernels.context import Context
from rdk.models.causal import CausalLM
from rdk.stats import shingles
from rdk.stats.calibration import Calibration
from rdk.stats.moments import Moments
from rdk.stats.reservoir import Reservoir
from rdk.stats.statistics import TOP_TOKENS, Statistics, weighted


def gather(
    so_far: Calibration, pair: Pair, passages: Sequence[Passage], generator: torch.Generator
) -> Calibration:
    """`so_far` with one batch added."""
    target, drafter = pair.target, pair.drafter
    if drafter:
        drafts = drafter.states([w.ids for w, _ in passages], [s.features for _, s in passages])
    else:
        drafts = [states.hidden[None] for _, states in passages]
    for held_out, weight in sorted({(w.held_out, w.weight) for w, _ in passages}):
        chosen = [
            (window, read.hidden[window.scored], drafted[:, window.scored])
            for (window, read), drafted in zip(passages, drafts, strict=True)
            if (window.held_out, window.weight) == (held_out, weight)
        ]
        windows, read, drafted = zip(*chosen, strict=True)
        hidden, states = torch.cat(read), torch.cat(drafted, 1)  # [N, d] and [depths, N, d']
        reached = states.isfinite().all(-1)
        # Exponential keys: a row is then sampled in proportion to its weight.
        keys = torch.empty(reached.shape, dtype=torch.float64)
        keys = keys.exponential_(weight, generator=generator).to(hidden.device)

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
            so_far = replace(so_far, rest=so_far.rest + added, held_out=sample)
        else:
            so_far = replace(so_far, fit=so_far.fit + added)
        if drafter:
            rows = wanted.nonzero()[:, 0]
            sample = so_far.trials if held_out else so_far.lessons
            lessons = _lessons(sample, windows, states, keys, rows, tops)
            so_far = so_far.with_lessons(held_out, **lessons)
    return so_far


def _lessons(
    sample: Reservoir,
    windows: Sequence[Window],
    states: Tensor,
    keys: Tensor,
    rows: Tensor,
    tops: dict[str, Tensor],
) -> dict[str, Tensor]:
    """At most one for each of these positions, at a depth that is half as likely as the one before:
    a deeper draft counts only if those before it were right."""
    rarity = 2.0 ** torch.arange(len(states), device=states.device)[:, None]
    depths = (keys[:, rows].roll(1, 1) * rarity).argmin(0)
    hidden, key = states[depths, rows], keys[0, rows]
    usable = (sample.admits(key) & hidden.isfinite().all(1)).nonzero()[:, 0]
    usable = usable[key[usable].argsort()[: sample.size]]

    texts = pad_sequence([window.ids for window in windows], batch_first=True).to(rows.device)
    places = [(i, end + 1) for i, w in enumerate(windows) for end in range(len(w.ids))[w.scored]]
    text, length = torch.tensor(places, device=rows.device)[rows[usable]].T
    matches = reference.match(Context.of(texts[text], length), len(usable))
    columns = {name: x[usable] for name, x in dict(key=key, hidden=hidden, **tops).items()}
    return columns | {"matches": matches.ids, "evidence": matches.evidence}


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
