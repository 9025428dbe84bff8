"""The sketch behind the head interface."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rdk.heads.base import Head
from rdk.kernels.operands import Operands, Sketch, arrange
from rdk.kernels.twin import TorchStep

if TYPE_CHECKING:
    from rdk.kernels.fused import TritonStep


class SketchHead(Head):
    """Softmax over the hot tokens and this state's candidates, and zero elsewhere."""

    def __init__(self, weight: Tensor, sketch: Sketch, hot: Tensor, candidates: int) -> None:
        super().__init__(weight)
        self.rank = len(sketch.offset)
        self.hot = hot
        self.candidates = candidates
        self.step = _fastest_step(arrange(sketch, self.weight.contiguous(), hot, candidates))

    @property
    def bytes_per_step(self) -> int:
        return sketch_bytes(len(self.weight), self.dim, self.rank, len(self.hot), self.candidates)

    def distribution(self, hidden: Tensor) -> Tensor:
        logits, ids = self.step.score(hidden)
        return logits.new_zeros(len(hidden), self.vocab_size).scatter_add_(1, ids, logits.softmax(-1))

    def best(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if k > self.step.operands.reach:
            return super().best(hidden, k)
        return self.step.topk(hidden, k)


def sketch_bytes(vocab_size: int, dim: int, rank: int, hot: int, candidates: int) -> int:
    scanned = vocab_size * (rank // 4 + 4)  # 2-bit codes, and a 16-bit scale and bias
    return scanned + 2 * dim * (rank + hot + candidates) + 4 * rank + 8 * hot


def _fastest_step(operands: Operands) -> "TorchStep | TritonStep":
    weight = operands.weight
    if (
        weight.is_cuda
        and weight.dtype in (torch.float16, torch.bfloat16)
        and torch.version.hip is None
        and torch.cuda.get_device_capability(weight.device)[0] >= 8
        and find_spec("triton")
    ):
        from rdk.kernels.fused import TritonStep

        return TritonStep(operands)
    return TorchStep(operands)
