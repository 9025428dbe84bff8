"""How much a model's layers hold, and how much of that one pass reads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Experts:
    count: int = 1  # in each layer
    chosen: int = 1  # by each token
    weights: float = 0  # of one expert of each layer
    bytes: float = 0  # of the same


@dataclass(frozen=True)
class Stack:
    layers: int
    weights: float  # that every token passes through: not an embedding's
    bytes: float  # of those
    cache_bytes: float = 0  # for each token of a request
    experts: Experts = Experts()

    @property
    def used(self) -> float:
        """The weights that one token is multiplied by."""
        return self.weights + self.experts.chosen * self.experts.weights

    def read(self, rows: float) -> float:
        """The bytes for so many tokens, if each chooses its experts at random."""
        experts = self.experts
        idle = (1 - experts.chosen / experts.count) ** rows
        return self.bytes + experts.count * (1 - idle) * experts.bytes
