"""Settling what keeps a published EAGLE draft from loading. The target's output cannot change."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from rdk.serving.hooks import around, hooked

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_PUBLISHED = "LlamaForCausalLMEagle"  # SGLang's name, which vLLM gives a prefix as it loads it


def register_names() -> None:
    from vllm import ModelRegistry

    for name in {_PUBLISHED, f"Eagle{_PUBLISHED}"} - {*ModelRegistry.get_supported_archs()}:
        ModelRegistry.models[name] = ModelRegistry.models["EagleLlamaForCausalLM"]


def settle_weights(worker: Any) -> None:
    def loading(original: Callable[..., None], **options: Any) -> None:
        from vllm.model_executor.models.llama_eagle import EagleLlamaForCausalLM

        with hooked(EagleLlamaForCausalLM, "load_weights", _load_eagle):
            original(**options)

    if getattr(worker.speculative_config, "method", None) == "eagle":
        around(worker, "load_model", loading)


def _load_eagle(original: Any, model: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Under the names that vLLM expects, and with the bias that its `fc` lacks."""
    import torch

    from rdk.models.checkpoint import plain_name

    unused = ("norm.", "layers.0.input_layernorm.")
    named, fc = {plain_name(name): weight for name, weight in weights}, model.model.fc
    if "fc.bias" in named and fc.bias is None:
        logger.warning("RDK: the draft's fc gets its bias, for which vLLM has no place")
        device = model.model.embed_tokens.weight.device
        fc.bias = torch.nn.Parameter(named["fc.bias"].to(device, fc.params_dtype), False)
    original(model, [item for item in named.items() if not item[0].startswith(unused)])
