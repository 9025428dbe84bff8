"""Everything that a pass over a corpus leaves behind."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from rdk.stats import shingles
from rdk.stats.moments import Moments
from rdk.stats.reservoir import Reservoir

TOP_TOKENS = 32  # of the target's distribution, kept at each sampled position
SAMPLED_POSITIONS = 8192


@dataclass(frozen=True)
class Statistics:
    """Adding two gives the statistics of both corpora."""

    counts: Tensor  # int64 [V]: how often each token occurred; float64 under fractional weights
    target: Moments = field(default_factory=Moments.empty)  # of the target's probabilities, [V]
    drafter: Moments = field(default_factory=Moments.empty)  # of the drafter's states, [d, d]
    tops: Reservoir = field(default_factory=lambda: Reservoir(SAMPLED_POSITIONS))  # "ids", "probs"
    shingles: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int32))
    # [V]: the part of `counts` that the target never read, where it read some and not all.
    unread: Tensor | None = None

    @staticmethod
    def empty(vocab_size: int) -> "Statistics":
        return Statistics(torch.zeros(vocab_size, dtype=torch.long))

    @property
    def expected_counts(self) -> Tensor:
        """float64 [V]: by the target's probabilities where it read the text, else as counted."""
        return self._unread_counts().double() + self.target.mean * self.target.count

    def _unread_counts(self) -> Tensor:
        if self.unread is not None:
            return self.unread
        return torch.zeros_like(self.counts) if self.target.count else self.counts

    def __add__(self, other: "Statistics") -> "Statistics":
        target, unread = self.target + other.target, None
        if target.count and any(x.unread is not None or not x.target.count for x in (self, other)):
            unread = self._unread_counts() + other._unread_counts()
        return Statistics(
            self.counts + other.counts,
            target,
            self.drafter + other.drafter,
            self.tops + other.tops,
            shingles.union(self.shingles, other.shingles) if len(other.shingles) else self.shingles,
            unread if unread is not None and unread.any() else None,
        )

    def to_tensors(self) -> dict[str, Tensor]:
        return {
            "counts": self.counts,
            "shingles": self.shingles,
            **nest("target", self.target.to_tensors()),
            **nest("drafter", self.drafter.to_tensors()),
            **nest("tops", self.tops.columns),
            **({} if self.unread is None else {"unread": self.unread}),
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        return cls(
            tensors["counts"],
            Moments.from_tensors(part("target", tensors)),
            Moments.from_tensors(part("drafter", tensors)),
            Reservoir(SAMPLED_POSITIONS, part("tops", tensors)),
            tensors["shingles"],
            tensors.get("unread"),
        )


def weighted(counts: Tensor, weight: float) -> Tensor:
    return counts * int(weight) if weight == int(weight) else counts.double() * weight


def nest(name: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{name}.{key}": value for key, value in tensors.items()}


def part(name: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `nest`."""
    return {k.removeprefix(f"{name}."): v for k, v in tensors.items() if k.startswith(f"{name}.")}
