"""The processes that torchrun started, or just this one."""

import atexit
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch
from safetensors.torch import load, save
from torch import Tensor, distributed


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

    def meet(self) -> None:
        if self.size > 1:
            distributed.barrier(self.group)

    def collect(self, tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Every other rank's tensors on rank 0, one rank at a time; nothing on the others."""
        if self.rank:
            content = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
            distributed.send(torch.tensor(len(content)), 0, self.group)
            distributed.send(torch.frombuffer(bytearray(content), dtype=torch.uint8), 0, self.group)
            return
        for other in range(1, self.size):
            distributed.recv(length := torch.tensor(0), other, self.group)
            distributed.recv(
                buffer := torch.empty(int(length), dtype=torch.uint8), other, self.group
            )
            yield load(buffer.numpy().tobytes())
