"""The interface of every head."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, cast

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.kernels.choice import times
from rdk.kernels.context import Context
from rdk.logit_transform import LogitTransform
from rdk.output_layer import OutputLayer
from rdk.quantised import Weight

if TYPE_CHECKING:  # only its type: the store, which reads it from a bundle, lies above the heads
    from rdk.store.materials import Materials


class Head(ABC):
    """Gives a distribution over the target's whole vocabulary, in the target's ids.

    A subclass defines `bytes_per_step` and `distribution`; `make` if it needs more than the
    weight, and `best` if it has a shortcut.
    """

    uses_map: ClassVar[bool] = False  # whether there is one such head for each token map
    # Whether it takes a shard, and maps rows to tokens itself. Else that is done around it.
    takes_any_layer: ClassVar[bool] = False
    takes_context = False  # whether `given` changes anything
    hot: Tensor | None = None  # the ids that are scored at every step, if not all
    shaping = LogitTransform()

    def __init__(self, weight: Tensor | OutputLayer) -> None:
        self.output = output = OutputLayer.of(weight)
        self.weight = cast(Tensor, output.weight)  # only a built-in head is given a quantised one
        self.dim, self.shaping = output.dim, output.transform
        self.vocab_size = output.shard.total if output.shard else len(output)

    @classmethod
    def make(cls, materials: "Materials") -> "Head":
        return cls(materials.weight)

    @property
    @abstractmethod
    def bytes_per_step(self) -> int:
        """The weights read for one row, counting an unquantised W at 16 bits."""

    @abstractmethod
    def distribution(self, hidden: Tensor) -> Tensor:
        """[M, d] states in the weight's dtype to float32 [M, V]."""

    def best(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The top k of `distribution`."""
        return top(self.distribution(hidden), k)

    def logits(self, hidden: Tensor, rows: Weight) -> Tensor:
        """float32 [M, K] for [K, d] rows of the weight, with the drafter's scale and soft cap."""
        return self.shaping(times(hidden, rows)).float()

    def given(self, context: Tensor | Context) -> "Head":
        """This head, for states that follow these tokens: [T], or [B, T] with -1 for padding on
        the left. The states are then the B requests' in order, with as many for each."""
        return self

    def probs(self, hidden: Tensor) -> Tensor:
        """[..., d] states to float32 [..., V]."""
        return self.distribution(self._rows(hidden)).reshape(*hidden.shape[:-1], self.vocab_size)

    def topk(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """[..., d] states to float32 probabilities and int64 ids, [..., k], the best first."""
        if not 0 < k <= self.vocab_size:
            raise RdkError(f"k must be from 1 to {self.vocab_size:,}, not {k}")
        probs, ids = self.best(self._rows(hidden), k)
        return probs.view(*hidden.shape[:-1], k), ids.view(*hidden.shape[:-1], k)

    def argmax(self, hidden: Tensor) -> Tensor:
        """[..., d] states to the int64 ids of their top tokens: all that a greedy chain needs."""
        return self.topk(hidden, 1)[1][..., 0]

    def top_logits(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """As `topk`, with logits on the drafter's own scale, up to a constant for each state."""
        probs, ids = self.topk(hidden, k)
        return probs.clamp(min=1e-38).log(), ids

    def _rows(self, hidden: Tensor) -> Tensor:
        if hidden.shape[-1:] != (self.dim,):
            raise RdkError(f"this head takes states of width {self.dim}, not {list(hidden.shape)}")
        if hidden.device != self.output.device:
            raise RdkError(f"the states are on {hidden.device}, the head on {self.output.device}")
        return hidden.detach().reshape(-1, self.dim).to(self.output.dtype)


class BuiltIn(Head):
    """Its constructor takes the output layer, and then the materials that `takes` names."""

    takes: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def make(cls, materials: "Materials") -> Head:
        return cls(materials.output, *(getattr(materials, name) for name in cls.takes))


def top(probs: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As in an engine, a tie for the one best token goes to the first."""
    values, columns = probs.max(1, keepdim=True) if k == 1 else probs.topk(k)
    return values, columns


def spread(values: Tensor, ids: Tensor, size: int) -> Tensor:
    """[M, K] values to [M, size]: in the columns `ids`, with zeros elsewhere."""
    return values.new_zeros(len(values), size).index_copy_(1, ids, values)


def guesses(head: Head, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `topk`, for a draft. A chain has no branches to weigh, so its probabilities are 1."""
    if k > 1:
        return head.topk(hidden, k)
    ids = head.argmax(hidden)[..., None]
    return torch.ones_like(ids, dtype=torch.float32), ids


def top_tokens(head: Head, hidden: Tensor) -> Tensor:
    """[N] on the CPU: the head's first choice at any number of states, on any device."""
    parts = [head.argmax(rows.to(head.output.device)) for rows in hidden.split(512)]
    return torch.cat(parts).cpu()
