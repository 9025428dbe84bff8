"""All that heads are fitted from and measured on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor

from rdk.stats.reservoir import Reservoir
from rdk.stats.statistics import Statistics, nest, part

HELD_OUT_STATES = 16384


@dataclass(frozen=True)
class Calibration:
    fit: Statistics
    rest: Statistics  # of the held-out text, on which settings are chosen and measured
    # "hidden": the drafter's states, or with no drafter the target's. "ids" and "probs": the
    # target's top tokens there.
    held_out: Reservoir = field(default_factory=lambda: Reservoir(HELD_OUT_STATES))

    @staticmethod
    def empty(vocab_size: int) -> "Calibration":
        return Calibration(Statistics.empty(vocab_size), Statistics.empty(vocab_size))

    @property
    def whole(self) -> Statistics:
        return self.fit + self.rest

    def __add__(self, other: "Calibration") -> "Calibration":
        held_out = self.held_out + other.held_out
        return Calibration(self.fit + other.fit, self.rest + other.rest, held_out)

    def to_tensors(self) -> dict[str, Tensor]:
        parts = nest("fit", self.fit.to_tensors()) | nest("rest", self.rest.to_tensors())
        return parts | nest("held_out", self.held_out.columns)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        fit, rest = (Statistics.from_tensors(part(name, tensors)) for name in ("fit", "rest"))
        return cls(fit, rest, Reservoir(HELD_OUT_STATES, part("held_out", tensors)))
