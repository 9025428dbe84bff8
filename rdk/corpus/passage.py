"""The unit of calibration: a stretch of tokens that the target has read or written."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from rdk.models.causal import States

T = TypeVar("T")

_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Window:
    ids: Tensor  # [T], the target's input
    tokens: Tensor  # [N], what counts as its text: all of `ids`, or just an answer
    held_out: bool
    weight: float = 1

    @property
    def scored(self) -> slice:
        """The positions that count: one for each of `tokens`, at the end."""
        return slice(len(self.ids) - len(self.tokens), None)


Passage = tuple[Window, States]


def is_held_out(index: int) -> bool:
    """One in six, from the second on, with no period that the order of the data could share."""
    return (index - 1) * _GOLDEN % 1 < 1 / 6


def batch_tokens(device: torch.device) -> int:
    """How many positions go through a model in one forward pass."""
    return 1024 if device.type == "cpu" else 16384


def batches(items: Iterable[T], size: Callable[[T], int], budget: int) -> Iterator[list[T]]:
    """Group items in order, so that a group padded to its largest stays within `budget`."""
    batch: list[T] = []
    largest = 0
    for item in items:
        if batch and (len(batch) + 1) * max(largest, size(item)) > budget:
            yield batch
            batch, largest = [], 0
        batch.append(item)
        largest = max(largest, size(item))
    if batch:
        yield batch


def chunks(items: Iterable[T], size: Callable[[T], int], least: int) -> Iterator[list[T]]:
    """Group items in order, closing a group once its sizes add up to `least`."""
    chunk: list[T] = []
    total = 0
    for item in items:
        chunk.append(item)
        if (total := total + size(item)) >= least:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk
