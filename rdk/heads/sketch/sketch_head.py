"""The sketch behind the head interface."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.heads.head import BuiltIn
from rdk.heads.sketch.fit import FittedSketch
from rdk.heads.sketch.restored_layer import RestoredLayer
from rdk.kernels import reference
from rdk.kernels.choice import kernels_for
from rdk.kernels.operands import arrange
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
        self.fitted, self.step = fitted, self.step_for(output, fitted)
        operands = self.step.operands
        self.vocab_size, self.hot = output.vocab_size, operands.hot
        self.setting, width = fitted.setting, operands.width
        self._padding = output.shard.widest(width, output.device) - width if output.shard else 0

    @property
    def bytes_per_step(self) -> int:
        bridge = self.step.operands.lifted * 2 * self.dim
        saved = self.setting.candidates * (2 * self.dim - self.output.row_bytes)  # if quantised
        return self.setting.bytes(len(self.output), self.dim) + bridge - saved

    def step_for(self, output: OutputLayer, fitted: FittedSketch) -> reference.Step:
        """It scores this rank's rows, and never talks to another rank."""
        restored = output.restored if isinstance(output, RestoredLayer) else None
        weight, (sketch, hot, candidates) = output.weight.contiguous(), vars(fitted).values()
        operands = arrange(sketch, weight, hot, candidates, output.tokens, restored)
        step: reference.Step = self.kernels.Step(operands)
        return step

    def take(self, output: OutputLayer, fitted: FittedSketch, step: reference.Step) -> None:
        """Copy in another fit of the same shapes, so that captured graphs stay valid."""
        pairs = list(zip(self.step.tensors(), step.tensors(), strict=True))
        if any(held.shape != new.shape for held, new in pairs):
            raise ValueError(f"a fit of {fitted.setting} cannot replace one of {self.setting}")
        for held, new in pairs:
            held.copy_(new)
        self.output, self.fitted = output, fitted

    def score(self, hidden: Tensor, top_only: bool = False) -> tuple[Tensor, Tensor]:
        """The exact logits of the tokens that this step scores, and their ids: [M, width].

        With `top_only`, it may skip candidates that have no real chance of being the top token.
        """
        logits, ids = self.step.score(hidden, top_only)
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

    def argmax(self, hidden: Tensor) -> Tensor:
        scored = self.score(self._rows(hidden), top_only=True)
        return self.step.argmax(*scored).view(hidden.shape[:-1])
