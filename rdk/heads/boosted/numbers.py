"""The few numbers that are fitted for the boosted head. A manifest holds them."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

LIMIT = 64.0

Number = Annotated[float, Meta(ge=-LIMIT, le=LIMIT)]
Additions = Literal["", "restored", "context", "restored+context"]


@dataclass(frozen=True)
class Numbers:
    scale: Annotated[float, Meta(gt=0, le=LIMIT)] = 1.0  # of all logits
    offset: Number = 0.0  # of the restored rows' logits
    # Of a matched token's bonus, as `kernels.reference.mix` takes them; None with no context.
    weights: Annotated[list[Number], Meta(min_length=7, max_length=7)] | None = None


@dataclass(frozen=True)
class Variant:
    """The sketch with some additions."""

    greedy: Numbers
    sampled: Numbers
    bytes: int
    retention: float | None  # of the full head's agreement with the target, on held-out text


@dataclass(frozen=True)
class Boost:
    kept: Additions  # those that paid
    positions: int  # held out
    variants: dict[Additions, Variant]

    def __post_init__(self) -> None:
        if self.kept not in self.variants:
            raise ValueError(f"the numbers for {self.kept!r} are missing")
