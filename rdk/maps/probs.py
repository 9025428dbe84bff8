"""The weaker-drafter probability file: one fixed distribution over the vocabulary."""

import math

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.maps.select import scores
from rdk.stats.statistics import Statistics
from rdk.vocabulary import Vocabulary


def probabilities(
    statistics: Statistics, vocabulary: Vocabulary, by: str | None = None, smoothing: float = 1.0
) -> Tensor:
    """float32 [V], from the target's mean or from the counts with `smoothing` added to each.

    By default from the mean, where the statistics have one.
    """
    by = by or ("mean" if statistics.target.count else "freq")
    if by not in ("mean", "freq"):
        raise RdkError(f"probabilities come from 'mean' or 'freq', not {by!r}")
    if not (math.isfinite(smoothing) and smoothing >= 0):
        raise RdkError(f"smoothing must be 0 or more, not {smoothing}")
    mass = scores(statistics, by)
    if by == "freq":
        mass = mass + smoothing * (torch.arange(len(mass)) < vocabulary.tokens)
    return (mass / mass.sum()).float()
