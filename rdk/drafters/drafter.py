"""What every kind of drafter offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from rdk.drafters.kinds import TreeShape
from rdk.errors import RdkError
from rdk.models.causal import CausalLM, States
from rdk.models.checkpoint import Checkpoint
from rdk.models.source import USE_AN_ENGINE, ModelSource
from rdk.output_layer import OutputLayer

DEPTHS = 5  # of drafting, at which a head is fitted


class Drafter(ABC):
    output: OutputLayer
    body: nn.Module  # what a draft step runs before the head
    taps: Sequence[int] = ()  # it reads the target's states after so many layers; else its last
    bytes_per_weight: float = 2  # in its body, as an engine holds it
    lm: CausalLM | None = None  # if it is a language model of its own, and reads no state

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, target: CausalLM) -> None: ...

    @staticmethod
    @abstractmethod
    def recognises(checkpoint: Checkpoint) -> bool: ...

    @staticmethod
    @abstractmethod
    def check(checkpoint: Checkpoint, target: ModelSource) -> None:
        """Refuse a drafter that was made for another target, before any weights are loaded."""

    @abstractmethod
    def states(
        self,
        sequences: Sequence[Tensor],
        features: Sequence[Tensor],
        depths: int = DEPTHS,
        since: int = 0,
    ) -> list[Tensor]:
        """What enters the head when drafts follow each sequence: [depths, T, d].

        At any depth, state t predicts token t + 1. A depth that cannot reach t yet holds NaN.
        So may the states of drafts that start before position `since`, to spare a long prompt.
        """


class StepDrafter(Drafter):
    """Drafts one token deeper with each pass, so that its drafts can branch."""

    @abstractmethod
    def step(
        self, ids: Tensor, previous: Tensor, positions: Tensor, mask: Tensor, cache: Any
    ) -> States:
        """[B, T] tokens and the features before them, the target's or its own, to its states."""


class BlockDrafter(Drafter):
    """Drafts a whole chain in one pass."""

    shape: TreeShape  # at first, the one that it was trained for. Every state depends on it

    @abstractmethod
    def remember(self, features: Tensor, cache: Any) -> None:
        """Add the target's [T, f] features, at the text's next T tokens, to the cache."""

    @abstractmethod
    def blocks(self, anchors: Tensor, starts: Tensor, cache: Any) -> Tensor:
        """[B] tokens at [B] places in the cache's text, to the [B, steps, d] states after each."""


def needs_an_engine(name: str, cause: str) -> RdkError:
    return RdkError(f"{name} {cause}, so RDK cannot run it without an engine: {USE_AN_ENGINE}")
