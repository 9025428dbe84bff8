"""Random heads with a fitted sketch, for tests that need no model."""

import torch

from rdk.heads.sketch.fit import SketchFitter
from rdk.output_layer import OutputLayer
from rdk.stats.moments import Moments


def random_problem(size, dim, *, states=600, seed=0):
    """A weight, and states whose spread falls off across directions as a drafter's does."""
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(size, dim, generator=generator) * 2 / dim**0.5
    axes = torch.linalg.qr(torch.randn(dim, dim, generator=generator)).Q
    spreads = 4 / (1 + torch.arange(dim) / 4) ** 0.7
    hidden = (torch.randn(states, dim, generator=generator) * spreads) @ axes + 0.5
    return weight, hidden


def fitted(weight, hidden, rank):
    return SketchFitter(OutputLayer.of(weight), Moments.joint(hidden)).fit(rank)
