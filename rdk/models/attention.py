"""Decoding a padded batch without copying the KV cache.

At every step stock transformers copies the cache to append to it, and again for each query head
that shares it. On a CPU those copies cost more than the model.
"""

import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

# cuDNN plans anew for each length, and the length changes at every step.
_OTHERS = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH", "OVERRIDEABLE")
without_cudnn = sdpa_kernel([getattr(SDPBackend, name) for name in _OTHERS])
_NAME = "rdk_grouped_sdpa"


def _grouped_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Any:
    """For one new token, treat the query heads of a KV head as that head's positions."""
    batch, heads, length, width = query.shape
    per_head = (mask is not None and mask.shape[1] > 1) or options.get("position_bias") is not None
    if length > 1 or per_head:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    grouped = query.reshape(batch, key.shape[1], -1, width)
    out = F.scaled_dot_product_attention(grouped, key, value, mask, scale=options.get("scaling"))
    return out.reshape(batch, 1, heads, -1), None


def use_grouped_attention(model: Any) -> None:
    if model.config._attn_implementation == "sdpa" and model._can_set_attn_implementation():
        AttentionInterface.register(_NAME, _grouped_attention)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)


def cache_keyword(model: Any) -> str:
    """transformers has renamed it, and a model's own code may have either name."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class _ReservedLayer(DynamicLayer):  # type: ignore[misc]
    """Appends in place, to storage for `capacity` positions."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        new = (key_states, value_states)
        if not self.is_initialized:
            self.lazy_initialization(*new)
            self._storage = [x.new_empty(*x.shape[:2], self._capacity, x.shape[3]) for x in new]
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        for storage, states in zip(self._storage, new, strict=True):
            storage[:, :, start:end] = states
        self.keys, self.values = (storage[:, :, :end] for storage in self._storage)
        return self.keys, self.values


def reserved_cache(config: Any, room: int) -> DynamicCache:
    """The model's usual cache, with room set aside in its full-attention layers."""
    cache = DynamicCache(config=config)
    cache.layers = [_ReservedLayer(room) if type(x) is DynamicLayer else x for x in cache.layers]
    return cache
