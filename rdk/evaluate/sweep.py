"""Scoring every setting on the target's traces."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from rdk.batching import chunks
from rdk.evaluate.prompts import Prompt
from rdk.evaluate.results import Missed
from rdk.evaluate.score import Scorer, Sums, score_trace
from rdk.evaluate.settings import Setting
from rdk.evaluate.timer import microseconds
from rdk.evaluate.trace import Tracer
from rdk.heads.head import Head
from rdk.maps.select import ranking, rankings, scores
from rdk.progress import Tally
from rdk.stats.statistics import Statistics


def sweep(
    settings: Sequence[Setting],
    make: Callable[[Setting], Head],
    tracer: Tracer,
    prompts: Sequence[Prompt],
    decode: bool,
    tally: Tally,
) -> list[Sums]:
    """Fills in each setting's row, apart from its figures."""
    decoder, sums, full_hits = tracer.decoder, [], None
    spell, room = decoder.target.source.tokenizer.decode, 6 * decoder.drafter.output.vocab_size
    # Heads share the target's distribution, but each holds a copy of its map's rows.
    for group in chunks(settings, lambda s: 0 if s.hot is None else len(s.hot), room):
        scorers = [Scorer.of(make(setting), len(prompts)) for setting in group]
        for index, trace in tracer.traces(prompts):
            score_trace(scorers, index, trace, decoder)
            for scorer in scorers:
                if decode:
                    scorer.decode(index, prompts[index].ids, trace, tracer)
                tally.add(1)
        full_hits = scorers[0].hits if full_hits is None else full_hits
        states = trace.drafter[torch.arange(decoder.shape.topk) % len(trace.drafter)]
        for setting, scorer in zip(group, scorers, strict=True):
            row, head, lost = setting.row, scorer.head, (full_hits - scorer.hits).most_common(10)
            row.bytes = head.bytes_per_step
            row.microseconds = microseconds(partial(head.topk, states, len(states)), states.device)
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
