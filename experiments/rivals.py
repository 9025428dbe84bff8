"""Other ways to make a head cheap with no training. The classes model acceptance, not speed."""

import torch
from torch import Tensor

import rdk
from rdk.heads.sketch.fit import FittedSketch
from rdk.heads.sketch.quick import quick_fit
from rdk.heads.sketch.setting import Setting
from rdk.heads.sketch.tune import widest_shape
from rdk.maps.select import ranking, scores
from rdk.output_layer import OutputLayer
from rdk.store.contents import statistics_of


def full_rank(output: OutputLayer) -> FittedSketch:
    """A 2-bit copy of the whole head, made without states, in the form that our kernels scan."""
    return quick_fit(output, setting=Setting(output.dim, 1, widest_shape(output)[1]))


def svd_sizes(size: int, dim: int) -> tuple[int, int, int]:
    """The rank, fixed rows and picked rows of vLLM PR 59740, whose head is 248,320 by 5,120."""
    return 16 * round(dim / 320), 64 * round(size / 485), 64 * round(size / 970)


class SvdRescore(rdk.Head):
    """A static list, picks by a plain SVD of W, and exact rescoring, as in vLLM PR 59740."""

    hot: Tensor

    def __init__(self, weight: Tensor, hot: Tensor, rank: int = 128, picked: int = 256) -> None:
        super().__init__(weight)
        self.hot, self._rank, self._scored = hot.to(weight.device), rank, len(hot) + picked
        rows = self.weight.float()
        self._axes: Tensor = torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -rank:]
        self._reduced = rows @ self._axes

    @classmethod
    def make(cls, materials: rdk.Materials) -> rdk.Head:
        order = ranking(scores(statistics_of(materials.bundle), "blend"))
        return cls(materials.weight, order[:1024])

    @property
    def bytes_per_step(self) -> int:
        return 2 * ((self.vocab_size + self.dim) * self._rank + self.dim * self._scored)

    def distribution(self, hidden: Tensor) -> Tensor:
        guesses = (hidden.float() @ self._axes @ self._reduced.T).index_fill_(
            1, self.hot, torch.inf
        )
        ids = guesses.topk(self._scored).indices
        probs = self.logits(hidden, self.weight).gather(1, ids).softmax(-1)
        return torch.zeros_like(guesses).scatter_(1, ids, probs)


class Int4(rdk.Head):
    """The whole head rounded to the nearest of 16 levels, with a scale for every 64 weights."""

    GROUP = 64

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        groups = self.weight.float().reshape(-1, self.GROUP)
        step = groups.abs().amax(1, keepdim=True).clamp(min=1e-12) / 7.5
        rounded = ((groups / step).floor().clamp(-8, 7) + 0.5) * step
        self._rounded = rounded.view_as(weight).to(weight.dtype)

    @property
    def bytes_per_step(self) -> int:
        return self.weight.numel() // 2 + 2 * self.weight.numel() // self.GROUP

    def distribution(self, hidden: Tensor) -> Tensor:
        return self.logits(hidden, self._rounded).softmax(-1)
