"""The scale and the soft cap that some model families put on their logits."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `rdk show` reads a manifest without torch
    from torch import Tensor


@dataclass(frozen=True)
class LogitTransform:
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: "Tensor") -> "Tensor":
        if self.scale != 1:
            logits = logits.float() * self.scale
        if self.cap:  # -inf marks a token that was left out
            capped = self.cap * (logits.float() / self.cap).tanh()
            logits = capped.masked_fill(logits.isneginf(), -math.inf)
        return logits
