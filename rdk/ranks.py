"""The processes that torchrun or an engine started, or just this one."""

import atexit
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

from torch import distributed

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    group: "distributed.ProcessGroup | None" = None

    @staticmethod
    def join() -> "Ranks":
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return Ranks()
        if not distributed.is_initialized():
            distributed.init_process_group("gloo")
            atexit.register(distributed.destroy_process_group)
        # Ranks meet only at the end, perhaps hours apart, and with their results on the CPU.
        group = distributed.new_group(backend="gloo", timeout=timedelta(days=7))
        return Ranks(distributed.get_rank(), distributed.get_world_size(), group)

    @staticmethod
    def among(ranks: list[int]) -> "Ranks":
        """These of an engine's processes, in a new group: one thread can use it beside the engine.
        No other process takes part, even in making it."""
        if len(ranks) == 1:
            return Ranks()
        group = distributed.new_group(ranks, backend="gloo", use_local_synchronization=True)
        return Ranks(distributed.get_rank(group), len(ranks), group)

    def gather(self, own: T) -> list[T]:
        """Every rank's, on every rank."""
        everyone = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(everyone, own, self.group)
        return everyone

    def meet(self) -> None:
        if self.size > 1:
            distributed.barrier(self.group)

    def collect(self, own: T) -> Iterator[T]:
        """Every other rank's on rank 0, one rank at a time; nothing on the others."""
        if self.rank:
            distributed.send_object_list([own], 0, self.group)
        for other in range(1, 0 if self.rank else self.size):
            distributed.recv_object_list(received := [own], other, self.group)
            yield received[0]
