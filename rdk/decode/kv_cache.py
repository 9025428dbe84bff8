"""One sequence's KV cache, with tentative tokens after the ones that are settled."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache


class KVCache:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.cache: Any = DynamicCache()
        self.length = 0  # of the settled tokens
        self._like = torch.empty(0, dtype=dtype, device=device)

    def append(self, count: int) -> tuple[Tensor, Tensor]:
        """Positions and mask for `count` more settled tokens, which it then counts."""
        causal = torch.ones(count, count, dtype=torch.bool, device=self._like.device).tril()
        inputs = self.speculate(torch.arange(count, device=self._like.device), causal)
        self.length += count
        return inputs

    def speculate(self, depths: Tensor, sees: Tensor) -> tuple[Tensor, Tensor]:
        """Positions and mask for T new tokens. `sees` is [T, all the tentative tokens so far]."""
        mask = self._like.new_zeros(len(sees), self.length + sees.shape[1])
        mask[:, self.length :].masked_fill_(~sees, -torch.inf)
        return (self.length + depths)[None], mask[None, None]

    def commit(self, chosen: list[int]) -> None:
        """Settle these tentative tokens, and drop the others."""
        start, end = self.length, self.length + len(chosen)
        for layer in self.cache.layers:
            for states in (layer.keys, layer.values):
                states[:, :, start:end] = states[:, :, start:][:, :, chosen]
            layer.keys, layer.values = layer.keys[:, :, :end], layer.values[:, :, :end]
        self.length = end
