"""Which of several settings is the faster, from repeated starts of an engine."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from rdk.evaluate.intervals import FEWEST, RESAMPLES, Bootstrap, Draws, Estimate, Sums, ratio
from rdk.serving.benchmark import Benchmark

_DOUBT = 0.05


class Race:
    def __init__(
        self, runs: Mapping[str, Sequence[Benchmark]], conversations: Sequence[int] = ()
    ) -> None:
        """By label. Each has at least one run, and all runs had the same requests."""
        prompts = range(len(next(iter(runs.values()))[0].answers))
        self._runs, self._bootstrap = runs, Bootstrap(prompts, conversations)
        self.size = self._bootstrap.size  # of the sample: prompts of different conversations
        self._logs = {k: np.log([r.output_throughput for r in own]) for k, own in runs.items()}
        # The more rows, the likelier it is that one wins by luck. With the doubt shared out, the
        # intervals of all rows hold together.
        self._doubt = _DOUBT / max(len(runs) - 1, 1)

    def throughput(self, label: str) -> float:
        return float(np.exp(self._logs[label].mean()))

    def speedup(self, label: str, over: str) -> Estimate:
        """Its interval holds the spread between starts, and that between prompts."""
        value = self.throughput(label) / self.throughput(over)
        if label == over:
            return Estimate(value, value, value, rough=True)
        if min(len(self._runs[label]), len(self._runs[over])) < 2:
            return Estimate(value, np.nan, np.nan, rough=True)
        spreads = self._between_starts(label, over), self._between_prompts(label, over)
        factor = float(np.exp(np.hypot(*spreads)))
        return Estimate(value, value / factor, value * factor, self.size < FEWEST)

    def beats(self, label: str, other: str) -> bool:
        speedup = self.speedup(label, other)
        return not speedup.rough and speedup.low > 1

    def _between_starts(self, label: str, other: str) -> float:
        """A few starts may agree by chance, so no pair is taken for steadier than all the rows."""
        pair, every = [self._logs[label], self._logs[other]], list(self._logs.values())
        variance = max(_pooled(pair), _pooled(every)) * sum(1 / len(own) for own in pair)
        return _student(self._doubt, _freedom(every)) * float(np.sqrt(variance))

    def _between_prompts(self, label: str, other: str) -> float:
        """On other prompts, speed would move about as accept length does."""
        draws = ratio(self._accept_lengths[label], self._accept_lengths[other])[1:]
        return _student(self._doubt, max(self.size - 1, 1)) * float(np.nanstd(np.log(draws)))

    @cached_property
    def _accept_lengths(self) -> dict[str, Draws]:
        bootstrap, ones = self._bootstrap, np.ones(1 + RESAMPLES)
        totals = {label: bootstrap.totals(cycle_sums(own)) for label, own in self._runs.items()}
        return {k: ratio(t["committed"], t["cycles"]) if t else ones for k, t in totals.items()}


def cycle_sums(runs: Sequence[Benchmark]) -> Sums:
    """For each request, over all runs. Nothing without speculation."""
    if not any(run.accept_length for run in runs):
        return {}
    counts = np.array([[(len(a.tokens) - 1, a.cycles) for a in run.answers] for run in runs], float)
    return dict(zip(("committed", "cycles"), counts.sum(0).T, strict=True))


def _freedom(groups: Sequence[Draws]) -> int:
    return sum(len(own) - 1 for own in groups)


def _pooled(groups: Sequence[Draws]) -> float:
    return sum(float(np.square(own - own.mean()).sum()) for own in groups) / _freedom(groups)


def _student(doubt: float, freedom: int) -> float:
    """What |t| exceeds with this chance. With t = √freedom · tan θ, θ's density is cos θ to the
    power of freedom − 1."""
    angles = np.linspace(0, np.pi / 2, 100_001)
    mass = np.cumsum(np.cos(angles) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(1 - doubt, mass / mass[-1], angles)))
