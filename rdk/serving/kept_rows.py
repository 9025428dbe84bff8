"""Keeping a quantised head as its checkpoint has it. An engine repacks it for its own kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from rdk.errors import RdkError
from rdk.quantised import Quantised, Weight, stored_weight
from rdk.serving.hooks import around

_KEPT = "_rdk_rows"


def keep_rows(layer: Any, dtype: torch.dtype, config: Mapping[str, Any] | None) -> None:
    """For an engine's `lm_head` module, before its weights are loaded."""

    def repacking(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        if module is not layer:
            return original(module, *args, **kwargs)
        rows: Weight | RdkError
        try:
            rows = stored_weight(dict(layer.named_parameters()), layer.embedding_dim, dtype, config)
        except RdkError as error:  # it matters only if this head turns out to be needed
            rows = error
        saved = rows.map(torch.clone) if isinstance(rows, Quantised) else None
        kept = None if isinstance(rows, torch.Tensor) else rows
        del rows  # which the engine may be about to quantise, and then to free
        result = original(module, *args, **kwargs)
        if saved and isinstance(kept, Quantised) and not _same(saved, kept):
            kept = saved  # it was repacked in place
        setattr(layer, _KEPT, kept)
        return result

    around(layer.quant_method, "process_weights_after_loading", repacking)


def rows_of(layer: Any) -> Weight:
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
    rows: torch.Tensor = weight.data
    return rows


def _same(one: Quantised, other: Quantised) -> bool:
    pairs = zip(one.parts, other.parts, strict=True)
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)
