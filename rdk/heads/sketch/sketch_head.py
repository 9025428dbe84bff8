"""The sketch behind the head interface."""

from dataclasses import replace
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.heads.head import BuiltIn
from rdk.heads.sketch.fit import FittedSketch
from rdk.kernels.operands import Operands, arrange
from rdk.kernels.reference import ReferenceStep
from rdk.output_layer import OutputLayer


class SketchHead(BuiltIn):
    """Softmax over the hot tokens and this state's candidates, and zero elsewhere.

    Under tensor parallelism a rank scans the rows that it holds. Each picks the full number of
    candidates, because likely tokens crowd into the first shard.
    """

    takes = ("sketch",)
    takes_shards = True
    hot: Tensor

    def __init__(self, output: OutputLayer, fitted: FittedSketch, *, fused: bool = True) -> None:
        """The `fused` kernels take seconds to compile for each setting."""
        super().__init__(output)
        self.step = (_fastest_step if fused else ReferenceStep)(self._arrange(fitted))
        self.hot, width = self.step.operands.hot, self.step.operands.width
        self.setting = fitted.setting._replace(hot=len(self.hot))
        self._padding = output.shard.widest(width, output.device) - width if output.shard else 0

    @property
    def bytes_per_step(self) -> int:
        return self.setting.bytes(len(self.output), self.dim)

    def refit(self, fitted: FittedSketch) -> None:
        """Take another fit of the same shapes in place, so that captured graphs stay valid."""
        old, arranged = self.step.operands, self._arrange(fitted)
        pairs = list(zip(old.tensors(), arranged.tensors(), strict=True))
        if any(held.shape != new.shape for held, new in pairs):
            raise ValueError(f"a fit of {fitted.setting} cannot replace one of {self.setting}")
        for held, new in pairs:
            held.copy_(new)
        self.step.operands_changed()

    def score(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The exact logits of the tokens that this step scores, and their rows: [M, width]."""
        logits, ids = self.step.score(hidden)
        if shard := self.output.shard:
            logits = F.pad(logits, (0, self._padding), value=-torch.inf)
            ids = F.pad(ids + shard.start, (0, self._padding))
            # One collective for both: float32 holds ids up to 16 million exactly.
            both = shard.gather(torch.cat([logits, ids.float()]))
            logits, ids = both[: len(hidden)], both[len(hidden) :].long()
        return self.shaping(logits), ids

    def distribution(self, hidden: Tensor) -> Tensor:
        logits, ids = self.score(hidden)
        nothing = logits.new_zeros(len(hidden), self.vocab_size)
        return nothing.scatter_add_(1, ids, logits.softmax(-1))

    def best(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if k > self.step.operands.reach:
            return super().best(hidden, k)
        return self.step.finish(*self.score(hidden), k)

    def _arrange(self, fitted: FittedSketch) -> Operands:
        sketch, hot = fitted.sketch, fitted.hot
        if shard := self.output.shard:
            own = slice(shard.start, shard.start + len(self.output))
            rows = {name: getattr(sketch, name)[own] for name in ("codes", "scale", "bias")}
            sketch = replace(sketch, **rows)
            hot = hot[(hot >= own.start) & (hot < own.stop)] - own.start
            hot = hot if len(hot) else hot.new_zeros(1)
        return arrange(sketch, self.output.weight.contiguous(), hot, fitted.candidates)


def _fastest_step(operands: Operands) -> ReferenceStep:
    weight = operands.weight
    fits = weight.is_cuda and weight.element_size() == 2 and torch.version.cuda
    if fits and find_spec("triton") and torch.cuda.get_device_capability(weight.device)[0] >= 8:
        from rdk.kernels.fused import TritonStep

        return TritonStep(operands)
    return ReferenceStep(operands)
