"""The sketch behind the head interface."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.heads.head import BuiltIn
from rdk.heads.sketch.fit import FittedSketch
from rdk.heads.sketch.restored_layer import RestoredLayer
from rdk.kernels import reference
from rdk.kernels.choice import kernels_for
from rdk.kernels.operands import Operands, arrange
from rdk.output_layer import OutputLayer


class SketchHead(BuiltIn):
    """Softmax over the hot tokens and this state's candidates, and zero elsewhere.

    Under tensor parallelism a rank scans the rows that it holds. Each picks the full number of
    candidates, because likely tokens crowd into the first shard.
    """

    takes = ("sketch",)
    takes_any_layer = True
    hot: Tensor

    def __init__(self, output: OutputLayer, fitted: FittedSketch, *, fused: bool = True) -> None:
        """The `fused` kernels take seconds to compile for each setting."""
        super().__init__(output)
        fused = fused and output.dtype.itemsize == 2
        self.kernels = kernels_for(output.device) if fused else reference
        self.step: reference.Step = self.kernels.Step(operands := self._arrange(fitted))
        self.vocab_size, self.hot = output.vocab_size, operands.tokens[operands.hot]
        self.setting, width = fitted.setting._replace(hot=len(self.hot)), operands.width
        self._padding = output.shard.widest(width, output.device) - width if output.shard else 0

    @property
    def bytes_per_step(self) -> int:
        bridge = self.step.operands.lifted * self.output.row_bytes
        return self.setting.bytes(len(self.output), self.dim) + bridge

    def refit(self, fitted: FittedSketch) -> None:
        """Take another fit of the same shapes in place, so that captured graphs stay valid."""
        old, arranged = self.step.operands, self._arrange(fitted)
        pairs = list(zip(old.tensors(), arranged.tensors(), strict=True))
        if any(held.shape != new.shape for held, new in pairs):
            raise ValueError(f"a fit of {fitted.setting} cannot replace one of {self.setting}")
        for held, new in pairs:
            held.copy_(new)
        self.hot = old.tokens[old.hot]
        self.step.operands_changed()

    def score(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The exact logits of the tokens that this step scores, and their ids: [M, width]."""
        logits, ids = self.step.score(hidden)
        if shard := self.output.shard:
            logits = F.pad(logits, (0, self._padding), value=-torch.inf)
            ids = F.pad(ids, (0, self._padding))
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
        output, sketch, hot = self.output, fitted.sketch, fitted.hot
        if shard := output.shard:
            rows = {name: getattr(sketch, name)[output.held] for name in ("codes", "scale", "bias")}
            sketch = replace(sketch, **rows)
            hot = hot[(hot >= shard.start) & (hot < shard.start + len(output.weight))] - shard.start
            hot = hot if len(hot) else hot.new_zeros(1)
        restored = output.restored if isinstance(output, RestoredLayer) else None
        weight = output.weight.contiguous()
        return arrange(sketch, weight, hot, fitted.candidates, output.tokens, restored)
