"""Two other ways to make a head cheap with no training. They model acceptance, and not speed."""

import torch
from torch import Tensor

import rdk
from rdk.maps.select import ranking, scores
from rdk.store.contents import statistics_of


class SvdRescore(rdk.Head):
    """A static list, picks by a plain SVD of W, and exact rescoring, as in vLLM PR 59740."""

    RANK, HOT, CANDIDATES = 128, 1024, 256
    hot: Tensor

    def __init__(self, weight: Tensor, hot: Tensor) -> None:
        super().__init__(weight)
        self.hot = hot.to(weight.device)
        rows = self.weight.float()
        self._axes: Tensor = torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -self.RANK :]
        self._reduced = rows @ self._axes

    @classmethod
    def make(cls, materials: rdk.Materials) -> rdk.Head:
        return cls(
            materials.weight, ranking(scores(statistics_of(materials.bundle), "blend"))[: cls.HOT]
        )

    @property
    def bytes_per_step(self) -> int:
        scanned = (self.vocab_size + self.dim) * self.RANK
        return 2 * (scanned + self.dim * (self.HOT + self.CANDIDATES))

    def distribution(self, hidden: Tensor) -> Tensor:
        guesses = (hidden.float() @ self._axes @ self._reduced.T).index_fill_(
            1, self.hot, torch.inf
        )
        ids = guesses.topk(self.HOT + self.CANDIDATES).indices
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
