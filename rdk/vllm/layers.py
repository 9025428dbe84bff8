"""vLLM's `lm_head` modules, as RDK's output layers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group, tensor_model_parallel_all_gather
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from rdk.errors import RdkError
from rdk.output_layer import OutputLayer, row_ids
from rdk.serving.hooks import hooked
from rdk.serving.lm_heads import if_readable, keep_rows, on_this_rank


def keeping_quantised() -> AbstractContextManager[None]:
    """While the models are made."""

    def made(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        keep_rows(layer)

    return hooked(ParallelLMHead, "__init__", made)


def output_layer(layer: Any, size: int, d2t: Tensor | None, vocab_size: int) -> OutputLayer:
    """Of a drafter's `layer`, of which its logits use the first `size` rows."""
    size = min(size, layer.org_vocab_size, vocab_size)
    if d2t is None:  # a drafter may know fewer tokens than the head that it shares
        d2t = torch.zeros(size, dtype=torch.long)
    ids = row_ids(d2t, size, vocab_size, "the draft")
    return replace(_on_this_rank(layer, size), vocab_size=vocab_size, token_ids=ids)


def targets_layer(target: Any, vocab_size: int) -> OutputLayer | None:
    """Only restored rows need it."""
    language = target.get_language_model() if hasattr(target, "get_language_model") else target
    layer = getattr(language, "lm_head", None) or getattr(target, "lm_head", None)
    layer = getattr(layer, "base_layer", layer)  # under any LoRA
    return if_readable(lambda: _on_this_rank(layer, vocab_size))


def _on_this_rank(layer: Any, size: int) -> OutputLayer:
    if not hasattr(layer, "shard_indices"):
        raise RdkError(f"RDK cannot read a head that is a {type(layer).__name__}")
    ranks = get_tp_group().rank_in_group, get_tp_group().world_size
    return on_this_rank(layer, size, *ranks, tensor_model_parallel_all_gather)
