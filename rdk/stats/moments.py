"""Means and second moments in float64, in a form that merges (Chan, Golub and LeVeque)."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Moments:
    """Of `count` vectors. `m2` sums squared deviations [n], or their outer products [n, n]."""

    count: float
    mean: Tensor
    m2: Tensor

    @staticmethod
    def empty() -> "Moments":
        zero = torch.zeros((), dtype=torch.float64)
        return Moments(0, zero, zero)

    @staticmethod
    def of(rows: Tensor) -> "Moments":
        """Of each column of [N, n] on its own."""
        variance, mean = torch.var_mean(rows, 0, correction=0)
        return Moments(len(rows), mean.double(), variance.double() * len(rows))

    @staticmethod
    def joint(rows: Tensor, products: torch.dtype = torch.float64) -> "Moments":
        """With the covariances between the columns, summed over these rows in `products`."""
        if not len(rows):
            return Moments.empty()
        mean = rows.mean(0, dtype=torch.float64)
        deviations = rows.to(products) - mean.to(products)
        return Moments(len(rows), mean, (deviations.T @ deviations).double())

    def __add__(self, other: "Moments") -> "Moments":
        if not self.count or not other.count:
            return self if self.count else other
        count = self.count + other.count
        shift = other.mean - self.mean.to(other.mean.device)
        between = shift.outer(shift) if self.m2.ndim == 2 else shift.square()
        between *= self.count * other.count / count
        mean = other.mean - shift * (self.count / count)
        return Moments(count, mean, between.add_(self.m2.to(between.device)).add_(other.m2))

    def __mul__(self, weight: float) -> "Moments":
        """As if each vector had come `weight` times."""
        return self if weight == 1 else Moments(self.count * weight, self.mean, self.m2 * weight)

    @property
    def variance(self) -> Tensor:
        """The population variance, or covariance."""
        return self.m2 / self.count

    def to_tensors(self) -> dict[str, Tensor]:
        count = torch.tensor(self.count, dtype=torch.float64)
        return {"count": count, "mean": self.mean, "m2": self.m2} if self.count else {}

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor]) -> "Moments":
        if not tensors:
            return Moments.empty()
        return Moments(float(tensors["count"]), tensors["mean"], tensors["m2"])
