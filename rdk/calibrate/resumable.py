"""A pass over numbered units of work, shared between ranks and resumed after any interruption.

What a unit adds depends only on its content and its number, so neither changes the result.
"""

import hashlib
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor

from rdk import __version__
from rdk.errors import RdkError, RdkWarning
from rdk.progress import Tally
from rdk.store.workspace import Workspace
from rdk.tensor_files import load_tensors, save_tensors

CHECKPOINT_SECONDS = 30.0


class Mergeable(Protocol):
    def __add__(self, other: Self) -> Self: ...

    def to_tensors(self) -> dict[str, Tensor]: ...

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self: ...


Unit = TypeVar("Unit")
State = TypeVar("State", bound=Mergeable)


@dataclass(frozen=True)
class ResumablePass(Generic[Unit, State]):
    key: object  # all that decides the result, apart from the units
    units: Callable[[], Iterable[Unit]]  # from the first, on every call
    content: Callable[[Unit], bytes]
    add: Callable[[State, int, Unit], State]
    size: Callable[[Unit], int]  # tallied for a unit done before, or by another rank
    empty: State
    tally: Tally

    def run(self, work: Workspace) -> State:
        """The whole result on rank 0, on the CPU."""
        units, last = self._resume(work)
        saved, saved_at = last, time.monotonic()
        try:
            for number, unit in enumerate(units, last.done):
                state = last.state
                if number % work.ranks.size == work.ranks.rank:
                    state = self.add(state, number, unit)
                else:
                    self.tally.add(self.size(unit))
                last = _Checkpoint(number + 1, self._after(last.digest, unit), state)
                if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                    last.save(work)
                    saved, saved_at = last, time.monotonic()
        except KeyboardInterrupt:
            if last is not saved:
                last.save(work)
            raise
        if last is not saved and saved.done:  # a run too short for one checkpoint needs none
            last.save(work)

        tensors = {name: tensor.cpu() for name, tensor in last.state.to_tensors().items()}
        total = self.empty.from_tensors(tensors)
        for theirs in work.ranks.collect(tensors):
            total += self.empty.from_tensors(theirs)
        return total

    def _resume(self, work: Workspace) -> "tuple[Iterator[Unit], _Checkpoint[State]]":
        """A checkpoint counts only if the same settings and the same units led to it."""
        key = hashlib.sha256(repr((__version__, self.key)).encode()).digest()
        start = _Checkpoint(0, key, self.empty)
        units, tensors = iter(self.units()), {}
        try:
            tensors = load_tensors(work.checkpoint) if work.checkpoint.exists() else {}
        except RdkError as error:
            warnings.warn(f"starting afresh: {error}", RdkWarning, stacklevel=2)
            work.checkpoint.unlink()
        if not tensors:
            return units, start
        done, expected = int(tensors.pop("done")), tensors.pop("digest").numpy().tobytes()
        digest = start.digest
        for unit in islice(units, done):
            digest = self._after(digest, unit)
            self.tally.add(self.size(unit))
        if digest == expected:
            warnings.warn("resuming an interrupted run", RdkWarning, stacklevel=2)
            return units, _Checkpoint(done, digest, self.empty.from_tensors(tensors))
        work.checkpoint.unlink()
        message = "the data, model or settings differ from the interrupted run's: starting afresh"
        warnings.warn(message, RdkWarning, stacklevel=2)
        self.tally.reset()
        return iter(self.units()), start

    def _after(self, digest: bytes, unit: Unit) -> bytes:
        return hashlib.sha256(digest + self.content(unit)).digest()


@dataclass(frozen=True)
class _Checkpoint(Generic[State]):
    done: int
    digest: bytes
    state: State

    def save(self, work: Workspace) -> None:
        digest = torch.tensor(list(self.digest), dtype=torch.uint8)
        place = {"done": torch.tensor(self.done), "digest": digest}
        save_tensors(self.state.to_tensors() | place, work.checkpoint)
