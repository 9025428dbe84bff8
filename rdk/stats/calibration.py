"""All that heads are fitted from and measured on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from rdk.stats.reservoir import Reservoir
from rdk.stats.statistics import Statistics, nest, part

HELD_OUT_STATES = 16384
LESSONS = 4096
_SAMPLES = {"held_out": HELD_OUT_STATES, "lessons": LESSONS, "trials": LESSONS}


@dataclass(frozen=True)
class Calibration:
    fit: Statistics
    rest: Statistics  # of the held-out text, on which settings are chosen and measured
    # "hidden": the drafter's states, or with no drafter the target's. "ids" and "probs": the
    # target's top tokens there.
    held_out: Reservoir = field(default_factory=lambda: Reservoir(HELD_OUT_STATES))
    # For the boosted head: as `held_out`, with the context's "matches" and their "evidence".
    lessons: Reservoir = field(default_factory=lambda: Reservoir(LESSONS))
    trials: Reservoir = field(default_factory=lambda: Reservoir(LESSONS))  # held-out lessons

    @staticmethod
    def empty(vocab_size: int) -> "Calibration":
        return Calibration(Statistics.empty(vocab_size), Statistics.empty(vocab_size))

    @property
    def whole(self) -> Statistics:
        return self.fit + self.rest

    def __add__(self, other: "Calibration") -> "Calibration":
        return Calibration(**{name: own + getattr(other, name) for name, own in vars(self).items()})

    def with_lessons(self, held_out: bool, **columns: Tensor) -> "Calibration":
        if held_out:
            return replace(self, trials=self.trials.adding(**columns))
        return replace(self, lessons=self.lessons.adding(**columns))

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = nest("fit", self.fit.to_tensors()) | nest("rest", self.rest.to_tensors())
        for name in _SAMPLES:
            tensors |= nest(name, getattr(self, name).columns)
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        fit, rest = (Statistics.from_tensors(part(name, tensors)) for name in ("fit", "rest"))
        samples = {name: Reservoir(size, part(name, tensors)) for name, size in _SAMPLES.items()}
        return cls(fit, rest, **samples)
