"""The parts of a drafter that has no class in transformers: its layers, weights and head."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModel

from rdk.errors import RdkError
from rdk.linear import use_in
from rdk.models.causal import CausalLM
from rdk.models.checkpoint import Checkpoint
from rdk.models.source import ModelSource
from rdk.output_layer import OutputLayer, row_ids

FAMILIES = ("llama", "qwen2", "qwen3")


def decoder_stack(config: Mapping[str, Any]) -> Any:
    """The family's own transformers model, reduced to its layers and rotary embedding."""
    family = config.get("model_type")
    if family not in FAMILIES:
        raise RdkError(f"EAGLE layers must be one of {', '.join(FAMILIES)}, not {family}")
    # Published configs keep the target's per-layer settings beside a single layer.
    bare = {"vocab_size": 1, "layer_types": None, "use_sliding_window": False}
    bare |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "mask_token_id"])
    settings = AutoConfig.for_model(**{**config, **bare})
    body = AutoModel.from_config(settings, attn_implementation="sdpa", dtype=torch.float32)
    body.embed_tokens = None
    body.norm = nn.Identity()
    return body


def fill(network: nn.Module, checkpoint: Checkpoint, target: CausalLM) -> None:
    """Load the checkpoint's tensors, beside the target. Published ones differ in their biases."""
    tensors, name = checkpoint.tensors, checkpoint.name
    for path, module in network.named_modules():
        if isinstance(module, nn.Linear):
            has_bias = f"{path.removeprefix('body.')}.bias" in tensors
            bias = nn.Parameter(torch.empty(module.out_features)) if has_bias else None
            module.register_parameter("bias", bias)
    # Parameters only: rounding the rotary frequencies would shift every position.
    for path, parameter in network.named_parameters():
        key = path.removeprefix("body.")
        if key not in tensors:
            raise RdkError(f"the checkpoint {name} lacks {key}")
        if tensors[key].shape != parameter.shape:
            raise RdkError(
                f"{key} in {name} has shape {list(tensors[key].shape)}, "
                f"but its config.json implies {list(parameter.shape)}"
            )
        parameter.data = tensors[key].to(target.device, target.model.dtype)
    use_in(network.to(target.device).eval().requires_grad_(False))


def head_of(checkpoint: Checkpoint, target: CausalLM) -> OutputLayer:
    """The drafter's own, perhaps with rows for only some tokens, or else the target's."""
    own, size = checkpoint.tensors.get("lm_head.weight"), target.config.vocab_size
    theirs = target.output_layer(bias=own is None)
    weight = theirs.weight if own is None else own.to(target.device, target.model.dtype)
    ids = row_ids(checkpoint.tensors.get("d2t"), len(weight), size, checkpoint.name)
    return OutputLayer(weight, size, ids, target=None if ids is None else theirs)


def check_made_for(name: str, config: Mapping[str, Any], target: ModelSource, *keys: str) -> None:
    for key in keys:
        theirs, wanted = config.get(key), getattr(target.config.get_text_config(), key)
        if theirs != wanted:
            raise RdkError(f"{name} is not for {target.name}: its {key} is {theirs}, not {wanted}")
