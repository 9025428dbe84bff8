"""The draft step in Triton: static shapes, no host sync, safe in CUDA graphs."""

import torch
from torch import Tensor

from rdk.kernels import ALL_UP_TO, reference
from rdk.kernels.bars import bars
from rdk.kernels.boost import boost
from rdk.kernels.finish import argmax, finish
from rdk.kernels.match import grow, match
from rdk.kernels.operands import Operands
from rdk.kernels.pick import pick
from rdk.kernels.project import project
from rdk.kernels.rescore import rescore
from rdk.kernels.rounding import round_block
from rdk.kernels.scan import scan
from rdk.kernels.weights import product

__all__ = ["Step", "boost", "grow", "match", "pick", "product", "round_block"]

_ROWS = 4096  # at a time, which keeps every offset within int32


class Step(reference.Step):
    """For 16-bit states, and a contiguous weight."""

    def __init__(self, operands: Operands) -> None:
        self.operands = operands

    def take(self, tensors: list[Tensor]) -> None:
        self.operands.take(tensors)

    def score(self, hidden: Tensor, top_only: bool = False) -> tuple[Tensor, Tensor]:
        op = self.operands
        op.check(hidden)
        hidden = hidden.to(op.weight.dtype).contiguous()
        logits = torch.empty(len(hidden), op.width, dtype=torch.float32, device=hidden.device)
        ids = torch.empty(len(hidden), op.width, dtype=torch.long, device=hidden.device)
        with torch.cuda.device_of(hidden):
            for start in range(0, len(hidden), _ROWS):
                part = [hidden, logits, ids]
                part = part if len(hidden) <= _ROWS else [x[start : start + _ROWS] for x in part]
                z, lifted = project(op, *part)
                winners, skips = scan(op, z), top_only and len(hidden) > ALL_UP_TO
                bar = bars(op, winners, *part[:2]) if skips else None
                rescore(op, winners, bar, lifted, *part)
        return logits, ids

    def finish(self, logits: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
        with torch.cuda.device_of(logits):
            return finish(logits, ids, k)

    def argmax(self, logits: Tensor, ids: Tensor) -> Tensor:
        with torch.cuda.device_of(logits):
            return argmax(logits, ids)
