"""What every drafter offers, and the plainest one: a small language model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from rdk.errors import RdkError
from rdk.models.causal import CausalLM


class Drafter(ABC):
    algorithm: str  # SGLang's --speculative-algorithm
    weight: Tensor  # [V, d], the head that it drafts with

    @abstractmethod
    def states(self, sequences: Sequence[Tensor], target_states: Sequence[Tensor]) -> list[Tensor]:
        """What enters the head when drafts follow each sequence: [depths, T, d].

        At any depth, state t predicts token t + 1. A depth that cannot reach t yet holds NaN.
        """


class SmallDrafter(Drafter):
    algorithm = "STANDALONE"

    def __init__(self, lm: CausalLM) -> None:
        self.lm = lm
        self.weight = head_weight(lm)

    def states(self, sequences: Sequence[Tensor], target_states: Sequence[Tensor]) -> list[Tensor]:
        # It reads tokens alone, so its state does not depend on the depth.
        return [hidden[None] for hidden in self.lm.states(sequences)]


def head_weight(lm: CausalLM) -> Tensor:
    if lm.head.bias is not None and lm.head.bias.any():
        raise RdkError(f"the head of {lm.name} has a bias, which draft heads do not support")
    return lm.head.weight.data
