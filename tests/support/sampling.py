"""Testing sampled answers against the distribution that plain decoding draws from."""

from collections import Counter

import torch
from transformers import (
    AutoModelForCausalLM,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)


@torch.no_grad()
def exact_distribution(bundle, prompt, length, sampling, floor=2e-3):
    """The probability of each likely answer and beginning of one, by transformers alone."""
    model = AutoModelForCausalLM.from_pretrained(bundle.about.models.target, dtype=torch.float32)
    warpers = [TemperatureLogitsWarper(float(sampling.temperature))]
    warpers += [TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
    warpers += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
    chances, open_ = {(): 1.0}, [()]
    while open_:
        start = open_.pop()
        logits = model(torch.tensor([[*prompt, *start]])).logits[:, -1]
        for warper in warpers:
            logits = warper(None, logits)
        probs = chances[start] * logits[0].double().softmax(-1)
        for token in (probs >= floor).nonzero()[:, 0].tolist():
            chances[*start, token] = float(probs[token])
            open_ += [(*start, token)] if len(start) + 1 < length else []
    return chances


def fit_p_value(answers, chances):
    """Pearson's test. An answer falls in the bin of its longest beginning that is listed."""
    expected = dict(chances)
    for start, chance in chances.items():
        if start:
            expected[start[:-1]] -= chance
    seen = Counter(
        max((a[:n] for n in range(len(a) + 1) if a[:n] in chances), key=len) for a in answers
    )
    bins = [(seen[start], chance * len(answers)) for start, chance in expected.items()]
    rare = [pair for pair in bins if pair[1] < 5]
    bins = [pair for pair in bins if pair[1] >= 5]
    bins.append((sum(n for n, _ in rare), max(sum(mean for _, mean in rare), 0.5)))
    chi_square = sum((n - mean) ** 2 / mean for n, mean in bins)
    halves = torch.tensor([len(bins) - 1, chi_square], dtype=torch.float64) / 2
    return float(torch.special.gammaincc(*halves))
