"""Scoring a head on a trace: sums for each prompt, from which every figure is a ratio."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rdk.decode.decoder import Decoder
from rdk.decode.verify import Replay
from rdk.evaluate.trace import Trace, Tracer
from rdk.heads.head import Head

RECALL_AT = 8

Sums = dict[str, NDArray[np.float64]]  # [prompts] each


@dataclass
class Scorer:
    head: Head
    cold: Tensor  # float32 [V]: 1 outside the head's hot ids
    sums: Sums
    hits: Counter[int] = field(default_factory=Counter)  # the target's top tokens that it drafted
    histogram: Counter[int] = field(default_factory=Counter)  # of accept lengths

    @staticmethod
    def of(head: Head, prompts: int) -> "Scorer":
        cold = torch.zeros(head.vocab_size, device=head.output.device)
        if head.hot is not None:
            cold.fill_(1).index_fill_(0, head.hot.to(cold.device), 0)
        return Scorer(head, cold, defaultdict(lambda: np.zeros(prompts)))

    def score(self, index: int, hidden: Tensor, p: Tensor, best: Tensor, decoder: Decoder) -> None:
        """At [N, d'] drafter states, where the target has the distribution p and the top `best`."""
        q = decoder.sampling.draft_probs(self.head.probs(hidden))
        # The token that would be drafted, and no other: 16-bit logits often tie for the top.
        agrees = self.head.topk(hidden, 1)[1][:, 0] == best
        likely, ids = q.topk(min(RECALL_AT, q.shape[1]))
        figures = {
            "agreement": agrees,
            "recall": agrees | ((ids == best[:, None]) & (likely > 0)).any(1),
            "cold_mass": q @ self.cold,
            "target_cold_mass": p @ self.cold,
            "overlap": torch.minimum(p, q).sum(1),
            "positions": len(hidden),
        }
        for name, values in figures.items():
            self.sums[name][index] += float(torch.as_tensor(values).sum())
        self.hits.update(best[agrees].tolist())

    def decode(self, index: int, prompt: Tensor, trace: Trace, tracer: Tracer) -> None:
        decoder, tokens, seed = tracer.decoder, tracer.max_new_tokens, tracer.seed
        replay = Replay(trace.answer.tolist(), trace.features) if decoder.sampling.greedy else None
        _, *cycles = decoder.decode(self.head, prompt, tokens, seed + index, replay)
        lengths = [len(step.tokens) for step in cycles]
        self.sums["committed"][index] += sum(lengths)
        self.sums["cycles"][index] += len(lengths)
        self.histogram.update(lengths)


def score_trace(scorers: list[Scorer], index: int, trace: Trace, decoder: Decoder) -> None:
    rows = 32 if trace.target.is_cpu else 512
    parts = (x.split(rows) for x in (trace.target, trace.drafter, trace.answer))
    for target, drafter, answer in zip(*parts, strict=True):
        logits = decoder.target.logits(target)
        p = decoder.sampling.target_probs(logits)
        best = answer if decoder.sampling.greedy else logits.argmax(1)
        for scorer in scorers:
            scorer.score(index, drafter, p, best, decoder)
