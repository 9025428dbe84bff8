"""What every drafter offers, and the plainest one: a small language model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from rdk.logits import Shaping
from rdk.manifest import Algorithm
from rdk.models.causal import CausalLM, States

DEPTHS = 5  # of drafting, at which a head is fitted


@dataclass(frozen=True)
class OutputLayer:
    """The full head that a drafter comes with."""

    weight: Tensor  # [V, d]; or [K, d], with `token_ids`
    vocab_size: int
    token_ids: Tensor | None = None  # [K]: EAGLE-3 has rows for only some of the target's ids
    shaping: Shaping = field(default_factory=Shaping)


class Drafter(ABC):
    algorithm: Algorithm  # SGLang's --speculative-algorithm
    output: OutputLayer
    body: nn.Module  # what a draft step runs before the head

    @abstractmethod
    def states(
        self, sequences: Sequence[Tensor], features: Sequence[Tensor], depths: int = DEPTHS
    ) -> list[Tensor]:
        """What enters the head when drafts follow each sequence: [depths, T, d].

        At any depth, state t predicts token t + 1. A depth that cannot reach t yet holds NaN.
        """

    @abstractmethod
    def step(
        self, ids: Tensor, previous: Tensor, positions: Tensor, mask: Tensor, cache: Any
    ) -> States:
        """[B, T] tokens and the features before them, the target's or its own, to its states."""


class SmallDrafter(Drafter):
    algorithm = "STANDALONE"

    def __init__(self, lm: CausalLM) -> None:
        self.lm = lm
        self.body = lm.model.base_model
        self.output = OutputLayer(lm.head_weight(), lm.config.vocab_size, shaping=lm.shaping)

    def states(
        self, sequences: Sequence[Tensor], features: Sequence[Tensor], depths: int = DEPTHS
    ) -> list[Tensor]:
        # It reads tokens alone, so its state does not depend on the depth.
        return [states.hidden[None] for states in self.lm.states(sequences)]

    def step(
        self, ids: Tensor, previous: Tensor, positions: Tensor, mask: Tensor, cache: Any
    ) -> States:
        return self.lm.read(ids, positions, mask, cache)
