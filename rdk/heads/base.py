"""The interface of every head."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.errors import RdkError


class Head(ABC):
    """Gives a distribution over the target's whole vocabulary, in the target's ids.

    A subclass defines `bytes_per_step` and `distribution`, and `best` if it has a shortcut.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight.detach()  # [V, d], the drafter's own: never copied or changed
        self.vocab_size, self.dim = weight.shape

    @property
    @abstractmethod
    def bytes_per_step(self) -> int:
        """The weights read for one row, counting W at 16 bits."""

    @abstractmethod
    def distribution(self, hidden: Tensor) -> Tensor:
        """[M, d] states in the weight's dtype to float32 [M, V]."""

    def best(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The top k of `distribution`."""
        probs, ids = self.distribution(hidden).topk(k)
        return probs, ids

    def probs(self, hidden: Tensor) -> Tensor:
        """[..., d] states to float32 [..., V]."""
        return self.distribution(self._rows(hidden)).view(*hidden.shape[:-1], self.vocab_size)

    def topk(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """[..., d] states to float32 probabilities and int64 ids, [..., k], the best first."""
        if not 0 < k <= self.vocab_size:
            raise RdkError(f"k must be from 1 to {self.vocab_size:,}, not {k}")
        probs, ids = self.best(self._rows(hidden), k)
        return probs.view(*hidden.shape[:-1], k), ids.view(*hidden.shape[:-1], k)

    def _rows(self, hidden: Tensor) -> Tensor:
        if hidden.shape[-1:] != (self.dim,):
            raise RdkError(f"this head takes states of width {self.dim}, not {list(hidden.shape)}")
        if hidden.device != self.weight.device:
            raise RdkError(f"the states are on {hidden.device}, the head on {self.weight.device}")
        return hidden.detach().reshape(-1, self.dim).to(self.weight.dtype)


def softmax_over(rows: Tensor, hidden: Tensor) -> Tensor:
    return F.linear(hidden, rows).softmax(-1, dtype=torch.float32)
