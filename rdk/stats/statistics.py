"""Everything that a pass over a corpus leaves behind."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from rdk.stats.moments import Moments


@dataclass(frozen=True)
class Statistics:
    """Adding two gives the statistics of both corpora."""

    counts: Tensor  # int64 [V]: how often each token occurred
    target: Moments = field(default_factory=Moments.empty)  # of the target's probabilities, [V]
    drafter: Moments = field(default_factory=Moments.empty)  # of the drafter's states, [d, d]

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(
            self.counts + other.counts, self.target + other.target, self.drafter + other.drafter
        )

    def cpu(self) -> "Statistics":
        return Statistics(self.counts.cpu(), self.target.cpu(), self.drafter.cpu())

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = {"counts": self.counts}
        for name, moments in (("target", self.target), ("drafter", self.drafter)):
            if moments.count:
                tensors[f"{name}.count"] = torch.tensor(moments.count)
                tensors[f"{name}.mean"] = moments.mean
                tensors[f"{name}.m2"] = moments.m2
        return tensors

    @staticmethod
    def from_tensors(tensors: dict[str, Tensor]) -> "Statistics":
        def moments(name: str) -> Moments:
            if f"{name}.count" not in tensors:
                return Moments.empty()
            count, mean, m2 = (tensors[f"{name}.{part}"] for part in ("count", "mean", "m2"))
            return Moments(int(count), mean, m2)

        return Statistics(tensors["counts"], moments("target"), moments("drafter"))
