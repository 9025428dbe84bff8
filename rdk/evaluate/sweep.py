"""Scoring every setting on the target's traces: sums for each prompt, whose ratios are figures."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rdk.batching import chunks
from rdk.decode.decoder import Decoder
from rdk.decode.verify import Replay
from rdk.evaluate.cycle import Cycle
from rdk.evaluate.intervals import Sums
from rdk.evaluate.lengths import cycles, sampled_cycles
from rdk.evaluate.own_head import check_head
from rdk.evaluate.prompts import Prompt
from rdk.evaluate.results import RECALL_AT, Missed
from rdk.evaluate.settings import Setting
from rdk.evaluate.speed import time_heads
from rdk.evaluate.trace import Trace, Tracer
from rdk.heads.head import Head
from rdk.kernels.context import Context
from rdk.maps.select import ranking, rankings, scores
from rdk.progress import Tally
from rdk.stats.statistics import Statistics


class Positions(NamedTuple):
    states: Tensor  # [depths, N, d'], the drafter's
    context: Context
    p: Tensor  # [N, V], the target's distribution
    best: Tensor  # [N], and its top token
    answer: Tensor  # [N], the token that it wrote


@dataclass
class Scorer:
    head: Head
    cold: Tensor  # float32 [V]: 1 outside the head's hot ids
    foreign: Tensor  # bool [V]: the tokens that the drafter has no row for
    sums: Sums
    hits: Counter[int] = field(default_factory=Counter)  # the target's top tokens that it drafted
    histogram: Counter[int] = field(default_factory=Counter)  # of accept lengths

    @staticmethod
    def of(head: Head, foreign: Tensor, prompts: int) -> "Scorer":
        cold = torch.zeros(head.vocab_size, device=head.output.device)
        if head.hot is not None:
            cold.fill_(1).index_fill_(0, head.hot.to(cold.device), 0)
        return Scorer(head, cold, foreign.to(cold.device), defaultdict(lambda: np.zeros(prompts)))

    def score(self, index: int, at: Positions, decoder: Decoder) -> None:
        (hidden, *_), context, p, best, answer = at
        check_head(head := self.head.given(context), hidden)
        q = decoder.sampling.draft_probs(head.probs(hidden))
        # The token that would be drafted, and no other: 16-bit logits often tie for the top.
        agrees = (drafted := head.argmax(hidden)) == best
        likely, ids = q.topk(min(RECALL_AT, q.shape[1]))
        figures = {
            "agreement": agrees,
            "recall": agrees | ((ids == best[:, None]) & (likely > 0)).any(1),
            "cold_mass": q @ self.cold,
            "target_cold_mass": p @ self.cold,
            "overlap": torch.minimum(p, q).sum(1),
            "outside": self.foreign[answer],
            "won_back": self.foreign[answer] & (drafted == answer),
            "positions": len(hidden),
        }
        for name, values in figures.items():
            self.sums[name][index] += float(torch.as_tensor(values).sum())
        self.hits.update(best[agrees].tolist())

    def chances(self, at: Positions, decoder: Decoder) -> Tensor:
        """[2, depths, N]: that a sampled draft is accepted, given the answer's token and not."""
        head, written, depths = self.head.given(at.context), at.answer[:, None], []
        for hidden in at.states[: decoder.shape.steps]:
            shared = torch.minimum(at.p, decoder.sampling.draft_probs(head.probs(hidden)))
            accepted = (shared.gather(1, written) / at.p.gather(1, written)).nan_to_num()
            depths.append(torch.stack([accepted[:, 0], shared.sum(1)]))
        return torch.stack(depths, 1)

    def decode(self, index: int, prompt: Tensor, trace: Trace, tracer: Tracer) -> None:
        decoder, tokens, seed = tracer.decoder, tracer.max_new_tokens, tracer.seed
        replay = Replay(trace.answer.tolist(), trace.features) if decoder.sampling.greedy else None
        _, *cycles = decoder.decode(self.head, prompt, tokens, seed + index, replay)
        lengths = [len(step.tokens) for step in cycles]
        self.sums["committed"][index] += sum(lengths)
        self.sums["cycles"][index] += len(lengths)
        self.histogram.update(lengths)


def _positions(prompt: Tensor, trace: Trace, decoder: Decoder) -> Iterator[Positions]:
    text = torch.cat([prompt.to(trace.answer), trace.answer])
    lengths = torch.arange(len(prompt), len(text), device=text.device)
    rows = 32 if text.is_cpu else 512
    parts = (x.split(rows) for x in (trace.target, trace.answer, lengths))
    for drafter, target, answer, ends in zip(trace.drafter.split(rows, 1), *parts, strict=True):
        logits, context = (
            decoder.target.logits(target),
            Context.of(text.expand(len(ends), -1), ends),
        )
        best = answer if decoder.sampling.greedy else logits.argmax(1)
        yield Positions(drafter, context, decoder.sampling.target_probs(logits), best, answer)


def sweep(
    settings: Sequence[Setting],
    make: Callable[[Setting], Head],
    tracer: Tracer,
    prompts: Sequence[Prompt],
    cycle: Cycle,
    decode: bool,
    tally: Tally,
) -> list[Sums]:
    """Fills in each setting's row, apart from its figures."""
    decoder, sums, full_hits = tracer.decoder, [], None
    spell, room = decoder.target.source.tokenizer.decode, 6 * decoder.drafter.output.vocab_size
    # Heads share the target's distribution, but each holds a copy of its map's rows.
    for group in chunks(settings, lambda s: 0 if s.hot is None else len(s.hot), room):
        scorers = [
            Scorer.of(make(setting), decoder.drafter.output.foreign, len(prompts))
            for setting in group
        ]
        for index, trace in tracer.traces(prompts):
            prompt, chances = prompts[index].ids, [list[Tensor]() for _ in scorers]
            for positions in _positions(prompt, trace, decoder):
                for scorer, own in zip(scorers, chances, strict=True):
                    scorer.score(index, positions, decoder)
                    if decoder.samples_drafts:
                        own.append(scorer.chances(positions, decoder))
            for scorer, own in zip(scorers, chances, strict=True):
                if decoder.samples_drafts:
                    accepted, overlap = torch.cat(own, 2)
                    needed = sampled_cycles(accepted, overlap, decoder.shape.steps)
                else:
                    needed = cycles(scorer.head, prompt, trace, decoder)
                scorer.sums["expected_cycles"][index] = needed
                scorer.sums["drafted"][index] = len(trace.answer) - 1
                if decode:
                    scorer.decode(index, prompt, trace, tracer)
                tally.add(1)
        full_hits = scorers[0].hits if full_hits is None else full_hits
        rows = [setting.row for setting in group]
        time_heads(rows, [scorer.head for scorer in scorers], trace.drafter[0], prompt, cycle)
        for row, scorer in zip(rows, scorers, strict=True):
            lost = (full_hits - scorer.hits).most_common(10)
            row.missed = [Missed(token, spell([token]), times) for token, times in lost]
            row.histogram = dict(sorted(scorer.histogram.items()))
            sums.append(scorer.sums)
    return sums


def coverage_curves(statistics: Statistics, tokens: Tensor) -> dict[str, dict[int, float]]:
    """For each ranking, the percentage of `tokens` within maps of rising size."""
    sizes = sorted({max(round(len(statistics.counts) / 2 ** (step / 2)), 1) for step in range(15)})
    curves = {}
    for by in rankings(statistics):
        places = ranking(scores(statistics, by)).argsort()[tokens]
        curves[by] = {kept: 100 * float((places < kept).float().mean()) for kept in sizes}
    return curves
