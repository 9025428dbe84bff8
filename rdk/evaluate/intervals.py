"""95% intervals from a bootstrap over prompts, paired: all heads share each resampling."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 2000
FEWEST = 8  # prompts of different conversations: resampling fewer says little about others

Sums = dict[str, NDArray[np.float64]]  # [prompts] each
Draws = NDArray[np.float64]  # [1 + RESAMPLES]: a figure on the prompts as they are, then resampled


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    rough: bool = False  # whether there were too few prompts for the interval to be shown

    @property
    def interval(self) -> list[float] | None:
        return [self.low, self.high] if np.isfinite([self.low, self.high]).all() else None


class Bootstrap:
    def __init__(self, chosen: Sequence[int], conversations: Sequence[int] = ()) -> None:
        """Over the prompts with these indices. Those of one conversation are drawn together."""
        own = [conversations[index] for index in chosen] if conversations else chosen
        distinct, which = np.unique(own, return_inverse=True)
        self.size, self._random = len(distinct), np.random.default_rng(0)
        times = self._random.multinomial(self.size, np.full(self.size, 1 / self.size), RESAMPLES)
        self._chosen, self._times = list(chosen), np.vstack([np.ones(self.size), times])[:, which]

    def totals(self, sums: Sums, counts: Container[str] = ()) -> dict[str, Draws]:
        """Two heads that never differed here may do so on other prompts, which no resampling
        shows. So each of the `counts` is in doubt by 3 either way, as in the rule of three."""
        totals = {name: self._times @ values[self._chosen] for name, values in sums.items()}
        for name in filter(counts.__contains__, totals):
            totals[name][1:] = (totals[name][1:] + self._random.laplace(size=RESAMPLES)).clip(0)
        return totals


def ratio(above: Draws, below: Draws) -> Draws:
    return np.divide(above, below, out=np.full_like(above, np.nan), where=below > 0)


def estimate(draws: Draws, rough: bool = False) -> Estimate:
    low, high = np.nanpercentile(draws[1:], [2.5, 97.5])
    return Estimate(float(draws[0]), float(low), float(high), rough)


def estimates(figures: Mapping[str, Draws], prompts: int) -> dict[str, Estimate]:
    """Of the figures that are defined on these prompts."""
    defined = {name: draws for name, draws in figures.items() if np.isfinite(draws[0])}
    return {name: estimate(draws, prompts < FEWEST) for name, draws in defined.items()}
