"""SGLang's `lm_head` modules, as RDK's output layers."""

from dataclasses import replace
from typing import Any

import torch

from rdk.errors import RdkError
from rdk.logit_transform import LogitTransform
from rdk.output_layer import OutputLayer, Shard, row_ids

_AMX = "use_intel_amx_backend"


def output_layer(
    layer: Any, targets_layer: Any, processor: Any, ids: torch.Tensor | None, vocab_size: int
) -> OutputLayer:
    """Of a drafter's `layer`, whose rows are the tokens `ids`, and its `LogitsProcessor`."""
    # A draft that shares the target's weight shares its packing too, though not its scales.
    shared = getattr(targets_layer, "weight", None) is getattr(layer, "weight", None)
    own, targets = _plain(layer, vocab_size), _plain(targets_layer, vocab_size)
    if own is None or (shared and targets is None):
        raise RdkError("RDK needs the head's weights unquantised, and not repacked")
    d2t = None if ids is None else ids.cpu() - torch.arange(len(ids))
    ids = row_ids(d2t, own.shard.total if own.shard else len(own), vocab_size, "the draft")
    scale, cap = processor.logit_scale or 1.0, processor.final_logit_softcapping or None
    targets = None if ids is None else targets
    return replace(own, token_ids=ids, transform=LogitTransform(scale, cap), target=targets)


def _plain(layer: Any, vocab_size: int) -> OutputLayer | None:
    """This rank's rows of one of SGLang's heads, unless they are quantised or repacked."""
    from sglang.srt.distributed import tensor_model_parallel_all_gather

    weight, place = getattr(layer, "weight", None), getattr(layer, "shard_indices", None)
    if weight is None or not place or hasattr(layer, "weight_scale") or getattr(layer, _AMX, False):
        return None
    start, end = place.org_vocab_start_index, place.org_vocab_end_index  # SGLang pads past them
    shard = Shard(start, layer.org_vocab_size, tensor_model_parallel_all_gather)
    output = OutputLayer(weight.data[: end - start], vocab_size)
    return replace(output, shard=shard) if layer.tp_size > 1 else output
