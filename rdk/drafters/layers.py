"""The layers of a drafter that has no class in transformers: its config, checks and weights."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from torch import nn
from transformers import AutoConfig, AutoModel

from rdk.drafters.drafter import needs_an_engine
from rdk.errors import RdkError
from rdk.linear import use_in
from rdk.models.causal import CausalLM
from rdk.models.checkpoint import Checkpoint
from rdk.models.packed import unpacked
from rdk.models.source import ModelSource, loading
from rdk.quantised import Weight

_USUAL_TENSORS = (
    r"d2t|t2d|.*inv_freq|(fc|norm|embed_tokens|lm_head|verifier_\w+)\.\w+"
    r"|layers\.\d+\.(self_attn\.([qkvo]_proj|[qk]_norm)|mlp\.(gate|up|down)_proj)\.\w+"
    r"|layers\.\d+\.(self_attn\.[qkv]_scale|(input|post_attention)_layernorm\.weight)"
)
# These change the arithmetic, and leave no trace in the tensors.
_USUAL_SETTINGS = {
    "use_gemma_norm": False,
    "attention_value_scale": 1,
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "partial_rotary_factor": 1,
    "scale_depth": None,
}
_ROPE = ("rope_parameters", "rope_scaling")


class _Fields(msgspec.Struct):
    """What RDK itself reads of a config. transformers checks the rest."""

    num_hidden_layers: int = 1
    vocab_size: int | None = None
    block_size: int | None = None
    mask_token_id: int | None = None
    sliding_window: int | None = None
    swa_window_size: int | None = None
    target_hidden_size: int | None = None
    layer_types: list[str] | None = None
    target_layer_ids: list[int] | None = None
    aux_hidden_state_layer_ids: list[int] | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    dflash_config: "_Fields | None" = None
    eagle_config: "_Fields | None" = None
    transformer_layer_config: "_Fields | None" = None


def settings_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The config, with that of the layers, which speculators nests."""
    try:
        msgspec.convert(checkpoint.config, _Fields)
    except msgspec.ValidationError as error:
        raise RdkError(f"the config.json of {checkpoint.name} is wrong: {error}") from error
    return checkpoint.config | (checkpoint.config.get("transformer_layer_config") or {})


def layer_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Many configs are a copy of the target's, whatever its family. The layers are still Llama's,
    or Qwen3's if they norm their queries."""
    config = settings_of(checkpoint)
    family = "qwen3" if "layers.0.self_attn.q_norm.weight" in checkpoint.tensors else "llama"
    if config.get("model_type") != "qwen3" and not config.get("head_dim"):
        with loading("config", checkpoint.name):
            config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    if "intermediate_size_mlp" in config:  # Llama 4's other size is that of its experts
        config["intermediate_size"] = config["intermediate_size_mlp"]
    for key in _ROPE:  # in text, the three axes of M-RoPE move together
        if rope := config.get(key):
            plain = {k: "default" if x == "mrope" else x for k, x in rope.items()}
            config[key] = {k: x for k, x in plain.items() if not k.startswith("mrope")}
    return config | {"model_type": family}


def check_layers(checkpoint: Checkpoint, config: Mapping[str, Any], own: str = "") -> None:
    """Refuse whatever would be left out. `own` matches the tensors that this kind adds."""
    name, known = checkpoint.name, re.compile(f"{_USUAL_TENSORS}|{own}")
    try:
        keys = checkpoint.weights(torch.float32)
    except RdkError as error:
        raise RdkError(f"{name}: {error}") from error
    if unknown := sorted(key for key in keys if not known.fullmatch(key)):
        raise needs_an_engine(name, f"has {unknown[0]}")
    if (count := config.get("num_hidden_layers")) != (
        held := _layers_held(checkpoint)
    ) and held > 1:
        raise RdkError(f"{name} holds {held} layers, but its num_hidden_layers is {count}")
    for settings in (config, *(config.get(key) or {} for key in _ROPE)):
        for key, usual in _USUAL_SETTINGS.items():
            if settings.get(key) not in (None, usual):
                raise needs_an_engine(name, f"sets {key} to {settings[key]}")


def _layers_held(checkpoint: Checkpoint) -> int:
    return len({key.split(".")[1] for key in checkpoint.tensors if key.startswith("layers.")})


def check_made_for(name: str, config: Mapping[str, Any], target: ModelSource, *keys: str) -> None:
    for key in keys:
        theirs, wanted = config.get(key), getattr(target.runnable_config.get_text_config(), key)
        if theirs != wanted:
            raise RdkError(f"{name} is not for {target.name}: its {key} is {theirs}, not {wanted}")


def check_taps(name: str, taps: list[int], target: ModelSource) -> list[int]:
    depth = target.runnable_config.get_text_config().num_hidden_layers
    if len(set(taps)) < len(taps) or not all(0 <= tap <= depth for tap in taps):
        raise RdkError(
            f"{name} is not for {target.name}: it reads the states after {taps} layers, "
            f"and that model has {depth}"
        )
    return sorted(taps)


def decoder_stack(config: Mapping[str, Any]) -> Any:
    """The family's own transformers model, reduced to its layers and rotary embedding."""
    # Published configs keep the target's per-layer settings beside a single layer.
    bare = {"vocab_size": 1, "layer_types": None, "use_sliding_window": False}
    bare |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "mask_token_id"])
    body = AutoModel.from_config(
        AutoConfig.for_model(**{**config, **bare}),
        attn_implementation="sdpa",
        dtype=torch.float32,
        trust_remote_code=False,
    )
    body.embed_tokens = None
    body.norm = nn.Identity()
    return body


def fill(network: nn.Module, weights: Mapping[str, Weight], name: str, target: CausalLM) -> None:
    """Load a checkpoint's weights, beside the target. Published ones differ in their biases."""
    for path, module in network.named_modules():
        if isinstance(module, nn.Linear):
            has_bias = f"{path.removeprefix('body.')}.bias" in weights
            bias = nn.Parameter(torch.empty(module.out_features)) if has_bias else None
            module.register_parameter("bias", bias)
    # Parameters only: rounding the rotary frequencies would shift every position.
    for path, parameter in network.named_parameters():
        key = path.removeprefix("body.")
        if key not in weights:
            raise RdkError(f"the checkpoint {name} lacks {key}")
        if weights[key].shape != parameter.shape:
            raise RdkError(
                f"{key} in {name} has shape {list(weights[key].shape)}, "
                f"but its config.json implies {list(parameter.shape)}"
            )
        parameter.data = unpacked(weights[key], target.device, target.dtype)
    use_in(network.to(target.device).eval().requires_grad_(False))
