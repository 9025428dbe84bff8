"""SGLang's `lm_head` modules, as RDK's output layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from rdk.errors import RdkError
from rdk.logit_transform import LogitTransform
from rdk.output_layer import OutputLayer, row_ids
from rdk.serving.hooks import after, around
from rdk.serving.lm_heads import if_readable, keep_rows, on_this_rank


def keep_quantised() -> None:
    """Before any model is made."""
    from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
    from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker

    packed: list[Any] = []

    def made(_: None, layer: Any, *args: object, **kwargs: object) -> None:
        keep_rows(layer)
        if hasattr(layer, "weight_packed"):
            packed.append(layer)

    def sharing(original: Callable[..., None], worker: Any) -> None:
        """SGLang hands the target's `weight` to the draft, and stops at a head that has none."""
        lacking = [layer for layer in packed if not hasattr(layer, "weight")]
        for layer in lacking:
            layer.weight = layer.weight_packed
        original(worker)
        for layer in lacking:
            if layer.weight is layer.weight_packed:
                del layer.weight

    after(ParallelLMHead, "__init__", made)
    around(EagleDraftWorker, "init_lm_head", sharing)


def output_layer(
    layer: Any, targets_layer: Any, processor: Any, ids: torch.Tensor | None, vocab_size: int
) -> OutputLayer:
    """Of a drafter's `layer`, whose rows are the tokens `ids`, and its `LogitsProcessor`."""
    # A draft that shares the target's weight shares its packing too, though not its scales.
    theirs = () if targets_layer is None else targets_layer.parameters()
    shared = any(weight is getattr(layer, "weight", None) for weight in theirs)
    own = _on_this_rank(targets_layer if shared else layer, vocab_size)
    d2t = None if ids is None else ids.cpu() - torch.arange(len(ids))
    ids = row_ids(d2t, own.shard.total if own.shard else len(own), vocab_size, "the draft")
    scale, cap = processor.logit_scale or 1.0, processor.final_logit_softcapping or None
    targets = None
    if ids is not None:
        targets = if_readable(lambda: _on_this_rank(targets_layer, vocab_size))
    return replace(own, token_ids=ids, transform=LogitTransform(scale, cap), target=targets)


def _on_this_rank(layer: Any, vocab_size: int) -> OutputLayer:
    from sglang.srt.distributed import tensor_model_parallel_all_gather
    from sglang.srt.runtime_context import get_parallel

    if layer is None:
        raise RdkError("the target keeps its head where RDK does not look for it")
    if getattr(layer, "use_intel_amx_backend", False):
        raise RdkError("RDK cannot read a head that SGLang has repacked for Intel's AMX")
    size = getattr(layer, "org_vocab_size", None) or len(layer.weight)  # SGLang pads past it
    ranks = get_parallel().tp_rank, get_parallel().tp_size, tensor_model_parallel_all_gather
    return replace(on_this_rank(layer, size, *ranks), vocab_size=vocab_size)
