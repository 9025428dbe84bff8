"""Reading an engine's `lm_head` module. SGLang's descends from vLLM's, and has the same names."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.output_layer import OutputLayer, Shard
from rdk.quantised import Quantised, Weight, stored_weight
from rdk.serving.hooks import around

logger = logging.getLogger(__name__)

_KEPT = "_rdk_rows"


def keep_rows(layer: Any) -> None:
    """Call it as the module is made. The engine will repack a quantised head for its own kernels,
    so RDK keeps the rows as the checkpoint has them."""
    if (scheme := layer.quant_config) is None:
        return
    config = (getattr(scheme, "config", None) or vars(scheme)) | {"quant_method": scheme.get_name()}
    dtype = torch.get_default_dtype()

    def repacking(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        if module is not layer:
            return original(module, *args, **kwargs)
        rows: Weight | RdkError
        try:
            rows = stored_weight(dict(layer.named_parameters()), layer.embedding_dim, dtype, config)
        except RdkError as error:  # it matters only if this head turns out to be needed
            rows = error
        saved = rows.map(torch.clone) if isinstance(rows, Quantised) else None
        kept = None if isinstance(rows, Tensor) else rows
        del rows  # which the engine may be about to quantise, and then to free
        result = original(module, *args, **kwargs)
        if saved and isinstance(kept, Quantised) and not _same(saved, kept):
            kept = saved  # it was repacked in place
        setattr(layer, _KEPT, kept)
        return result

    around(layer.quant_method, "process_weights_after_loading", repacking)


def on_this_rank(
    layer: Any, size: int, rank: int, ranks: int, gather: Callable[[Tensor], Tensor]
) -> OutputLayer:
    """This rank's share of the first `size` rows."""
    rows = _rows(layer)
    if getattr(layer, "tp_size", 1) > 1:
        start, end = (
            layer.shard_indices.org_vocab_start_index,
            layer.shard_indices.org_vocab_end_index,
        )
        rows = rows[: min(end, size) - start]
    else:  # every rank holds it whole, but they must draft, and refit, as one
        start = rank * (each := math.ceil(size / ranks))
        rows = rows[start : min(start + each, size)]
    return OutputLayer(rows, size, shard=Shard(start, size, gather) if ranks > 1 else None)


def if_readable(read: Callable[[], OutputLayer]) -> OutputLayer | None:
    """For the target's head, which only restored rows need."""
    try:
        return read()
    except RdkError as error:
        logger.warning("RDK restores no rows: %s", error)
        return None


def _rows(layer: Any) -> Weight:
    """With the engine's padding. They share its memory unless it has repacked them."""
    if isinstance(kept := getattr(layer, _KEPT, None), RdkError):
        raise kept
    if isinstance(kept, Quantised):
        return kept
    weight = getattr(layer, "weight", None)
    if weight is None or not weight.is_floating_point() or weight.element_size() < 2:
        raise RdkError(
            "RDK cannot read a head that the engine quantised as it loaded it: use a checkpoint "
            "that holds it quantised, or leave the head out of the quantisation"
        )
    rows: Tensor = weight.data
    return rows


def _same(one: Quantised, other: Quantised) -> bool:
    pairs = zip(one.parts, other.parts, strict=True)
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)
