"""The sketch behind the head interface."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.heads.head import BuiltIn
from rdk.heads.sketch.fit import FittedSketch
from rdk.heads.sketch.restored_layer import RestoredLayer
from rdk.kernels import PICKED, reference
from rdk.kernels.choice import kernels_for, times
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
    sketch_is_used = True  # at any number of rows

    def __init__(self, output: OutputLayer, fitted: FittedSketch, *, fused: bool = True) -> None:
        """The `fused` kernels take seconds to compile for each setting."""
        super().__init__(output)
        fused = fused and output.dtype.itemsize == 2
        self.kernels = kernels_for(output.device) if fused else reference
        self.fitted, operands = fitted, operands_of(output, fitted)
        self.step: reference.Step = self.kernels.Step(operands)
        self.vocab_size, self.hot = output.vocab_size, operands.hot
        # For so many rows, and whether only their top tokens are wanted. A server sets it.
        self.sketch_pays: Callable[[int, bool], bool] = lambda rows, top_only: True
        self.setting, width = fitted.setting, operands.width
        self._padding = output.shard.widest(width, output.device) - width if output.shard else 0

    @property
    def bytes_per_step(self) -> int:
        bridge = self.step.operands.lifted * 2 * self.dim
        saved = self.setting.candidates * (2 * self.dim - self.output.row_bytes)  # if quantised
        return self.setting.bytes(len(self.output), self.dim) + bridge - saved

    def take(self, output: OutputLayer, fitted: FittedSketch, tensors: list[Tensor]) -> None:
        """Another fit, with the tensors of its `operands_of`, in the room of the first one."""
        self.step.take(tensors)
        self.output, self.fitted, self.setting = output, fitted, fitted.setting

    def score(self, hidden: Tensor, top_only: bool = False) -> tuple[Tensor, Tensor]:
        """The exact logits of the tokens that this step scores, and their ids: [M, width].

        With `top_only`, it may skip candidates that have no real chance of being the top token.
        """
        sketched = self.sketch_pays(len(hidden), top_only)
        logits, ids = self.score_here(hidden, top_only, sketched)
        if shard := self.output.shard:
            padding = 0, self._padding * sketched
            logits, ids = F.pad(logits, padding, value=-torch.inf), F.pad(ids, padding)
            # One collective for both: float32 holds ids up to 16 million exactly.
            both = shard.gather(torch.cat([logits, ids.float()]))
            logits, ids = both[: len(hidden)], both[len(hidden) :].long()
        return self.shaping(logits), ids

    def score_here(self, hidden: Tensor, top_only: bool, sketched: bool) -> tuple[Tensor, Tensor]:
        """Of this rank's rows, with no scale or cap: by the sketch, or by the whole matmul."""
        if sketched:
            return self.step.score(hidden, top_only)
        logits, ids = self.kernels.pick(
            times(hidden, self.output.weight), self.step.operands.tokens
        )
        return logits, ids

    def distribution(self, hidden: Tensor) -> Tensor:
        logits, ids = self.score(hidden)
        nothing = logits.new_zeros(len(hidden), self.vocab_size)
        return nothing.scatter_add_(1, ids, logits.softmax(-1))

    def best(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if k > min(self.step.operands.reach, PICKED):
            return super().best(hidden, k)
        return self.step.finish(*self.score(hidden), k)

    def argmax(self, hidden: Tensor) -> Tensor:
        scored = self.score(self._rows(hidden), top_only=True)
        return self.step.argmax(*scored).view(hidden.shape[:-1])


def operands_of(output: OutputLayer, fitted: FittedSketch, room: int | None = None) -> Operands:
    """They score this rank's rows."""
    restored = output.restored if isinstance(output, RestoredLayer) else None
    weight, (sketch, hot, candidates) = output.weight.contiguous(), vars(fitted).values()
    return arrange(sketch, weight, hot, candidates, output.tokens, restored, room)
