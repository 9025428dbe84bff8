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
    layers: float
    weights: float  # that every token passes through: not an embedding's
    bytes: float  # of those
    cache_bytes: float = 0  # for each token of a request
    experts: Experts = Experts()

    def __add__(self, other: "Stack") -> "Stack":
        one, two = self.experts, other.experts
        count, chosen = max((one.count, one.chosen), (two.count, two.chosen))
        return Stack(
            self.layers + other.layers,
            self.weights + other.weights,
            self.bytes + other.bytes,
            self.cache_bytes + other.cache_bytes,
            Experts(count, chosen, one.weights + two.weights, one.bytes + two.bytes),
        )

    @property
    def stored(self) -> float:
        """All weights."""
        return self.weights + self.experts.count * self.experts.weights

    @property
    def held(self) -> float:
        """Their bytes."""
        return self.bytes + self.experts.count * self.experts.bytes

    @property
    def used(self) -> float:
        """The weights that one token is multiplied by."""
        return self.weights + self.experts.chosen * self.experts.weights

    def read(self, rows: int) -> float:
        """The bytes for so many tokens, if each chooses its experts at random."""
        experts = self.experts
        idle = (1 - experts.chosen / experts.count) ** rows
        return self.bytes + experts.count * (1 - idle) * experts.bytes
