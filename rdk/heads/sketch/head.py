"""The sketch behind the head interface."""

from importlib.util import find_spec
from typing import Protocol

import torch
from torch import Tensor

from rdk.heads.base import Head
from rdk.heads.materials import Materials
from rdk.heads.sketch.storage import Fitted, load_sketch
from rdk.kernels.operands import Operands, arrange
from rdk.kernels.twin import TorchStep


class Step(Protocol):
    operands: Operands

    def score(self, hidden: Tensor) -> tuple[Tensor, Tensor]: ...

    def finish(self, logits: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]: ...


class SketchHead(Head):
    """Softmax over the hot tokens and this state's candidates, and zero elsewhere."""

    hot: Tensor

    def __init__(self, weight: Tensor, fitted: Fitted, *, fused: bool = True) -> None:
        """The `fused` kernels take seconds to compile for each setting."""
        super().__init__(weight)
        self.rank, self.candidates = fitted.rank, fitted.candidates
        self.hot = fitted.hot.to(weight.device)
        operands = arrange(fitted.sketch, self.weight.contiguous(), self.hot, self.candidates)
        self.step = _fastest_step(operands) if fused else TorchStep(operands)

    @classmethod
    def make(cls, materials: Materials) -> Head:
        fitted, fingerprint = load_sketch(materials.bundle)
        fingerprint.check(materials.weight, f"the sketch in {materials.bundle.path}")
        return cls(materials.weight, fitted)

    @property
    def bytes_per_step(self) -> int:
        return sketch_bytes(len(self.weight), self.dim, self.rank, len(self.hot), self.candidates)

    def score(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The exact logits of the tokens that this step scores, and their ids: [M, width]."""
        logits, ids = self.step.score(hidden)
        return self.shaping(logits), ids

    def distribution(self, hidden: Tensor) -> Tensor:
        logits, ids = self.score(hidden)
        return logits.new_zeros(len(hidden), self.vocab_size).scatter_add_(
            1, ids, logits.softmax(-1)
        )

    def best(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if k > self.step.operands.reach:
            return super().best(hidden, k)
        return self.step.finish(*self.score(hidden), k)


def sketch_bytes(vocab_size: int, dim: int, rank: int, hot: int, candidates: int) -> int:
    scanned = vocab_size * (rank // 4 + 4)  # 2-bit codes, and a 16-bit scale and bias
    return scanned + 2 * dim * (rank + hot + candidates) + 4 * rank + 8 * hot


def _fastest_step(operands: Operands) -> Step:
    weight = operands.weight
    if (
        weight.is_cuda
        and weight.dtype in (torch.float16, torch.bfloat16)
        and torch.version.cuda
        and torch.cuda.get_device_capability(weight.device)[0] >= 8
        and find_spec("triton")
    ):
        from rdk.kernels.fused import TritonStep

        return TritonStep(operands)
    return TorchStep(operands)
