"""The sketch under tensor parallelism: each rank scans the tokens whose rows of W it holds."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.heads.sketch.head import SketchHead
from rdk.heads.sketch.storage import Fitted


class ShardedSketchHead(SketchHead):
    """`weight` is the rows from `start` on. `gather` joins the ranks' tensors along the last axis.

    Every rank picks the full number of candidates: likely tokens crowd into the first shard.
    """

    def __init__(
        self, weight: Tensor, fitted: Fitted, start: int, gather: Callable[[Tensor], Tensor]
    ) -> None:
        rows, whole = slice(start, start + len(weight)), fitted.sketch
        own = replace(
            whole, codes=whole.codes[rows], scale=whole.scale[rows], bias=whole.bias[rows]
        )
        hot = fitted.hot[(fitted.hot >= rows.start) & (fitted.hot < rows.stop)] - start
        super().__init__(
            weight, Fitted(own, hot if len(hot) else hot.new_zeros(1), fitted.candidates)
        )
        self.vocab_size = len(whole.codes)
        self._start, self._gather = start, gather
        width = self.step.operands.width
        self._padding = (
            int(gather(weight.new_full((1, 1), width, dtype=torch.float32)).max()) - width
        )

    def score(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits, ids = super().score(hidden)
        logits = F.pad(logits, (0, self._padding), value=-torch.inf)
        ids = F.pad(ids + self._start, (0, self._padding))
        # One collective for both: float32 holds ids up to 16 million exactly.
        both = self._gather(torch.cat([logits, ids.float()]))
        return both[: len(hidden)].contiguous(), both[len(hidden) :].long()
