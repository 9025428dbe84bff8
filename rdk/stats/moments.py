"""Means and second moments in float64, in a form that merges (Chan, Golub and LeVeque)."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Moments:
    """Of `count` vectors. `m2` sums squared deviations [n], or their outer products [n, n]."""

    count: int
    mean: Tensor
    m2: Tensor

    @classmethod
    def empty(cls) -> Self:
        zero = torch.zeros((), dtype=torch.float64)
        return cls(0, zero, zero)

    @classmethod
    def of(cls, rows: Tensor, *, outer: bool = False) -> Self:
        if not len(rows):
            return cls.empty()
        mean = rows.mean(0, dtype=torch.float64)
        deviations = rows - mean
        m2 = deviations.T @ deviations if outer else deviations.square_().sum(0)
        return cls(len(rows), mean, m2)

    def __add__(self, other: "Moments") -> "Moments":
        if not self.count or not other.count:
            return self if self.count else other
        count = self.count + other.count
        shift = other.mean - self.mean
        between = shift.outer(shift) if self.m2.ndim == 2 else shift.square()
        return Moments(
            count,
            self.mean + shift * (other.count / count),
            self.m2 + other.m2 + between * (self.count * other.count / count),
        )

    @property
    def variance(self) -> Tensor:
        """The population variance, or covariance."""
        return self.m2 / self.count

    def cpu(self) -> "Moments":
        return Moments(self.count, self.mean.cpu(), self.m2.cpu())
