"""Grouping items by their sizes."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

CHUNK = 4096  # rows: their matmul with a d × d matrix holds a GPU for a few milliseconds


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
