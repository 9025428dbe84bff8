"""A model's `Stack`, counted from its config. Norms and biases are too small to count."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

from rdk.errors import RdkWarning
from rdk.models.config_file import ConfigFile
from rdk.models.stack import Experts, Stack

_GATED_QUERIES = ("qwen3_next", "qwen3_5")  # their q_proj also gives a gate for each head
_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}  # of Nemotron-H's pattern


class Part(NamedTuple):
    module: str  # one of its linear layers, whose format stands for all
    weights: int
    cache: float = 0  # the bytes that a pass reads for each request


def stack_of(config: ConfigFile, context: int, layers: Iterable[int] | None = None) -> Stack:
    """With requests of `context` tokens. A layer past the last is an MTP layer."""
    depth = config.size("num_hidden_layers")
    stack = Stack(0, 0, 0)
    for index in range(depth) if layers is None else layers:
        stack += _layer(config, index, context, is_mtp=index >= depth)
    return stack


def _layer(config: ConfigFile, index: int, context: int, is_mtp: bool) -> Stack:
    fields, dim = config.fields, config.size("hidden_size")
    # Nemotron-H's layers are a mixer or an MLP, never both, and its MLPs have no gate.
    halves = fields.get("hybrid_override_pattern") or fields.get("layers_block_type")
    halves = halves if "nemotron" in config.model_type else None
    kinds = [] if is_mtp else halves or fields.get("layer_types") or []
    kind = _LETTERS.get(kinds[index], kinds[index]) if index < len(kinds) else "attention"
    if not (kinds or is_mtp) and (index + 1) % config.size("full_attention_interval", default=1):
        kind = "linear_attention"
    is_half, matrices = bool(halves and kinds), 2 if halves else 3
    parts = [] if kind in ("mlp", "moe") else [_mixer(config, str(kind), context)]
    experts = Experts()
    # Checkpoints give an MTP layer the next number, or a name of its own.
    has_name = is_mtp and not {"num_nextn_predict_layers", "num_mtp_layers"} & fields.keys()
    path = "mtp.layers.0" if has_name else f"layers.{index}"

    count = config.size(*_EXPERTS, default=0)
    if kind == "moe" or (not is_half and count > 1 and (is_mtp or _is_sparse(config, index))):
        width = config.size("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size")
        one = matrices * config.size("moe_latent_size", default=dim) * width
        each = config.formats.of(f"{path}.mlp.experts.0.up_proj").bytes
        experts = Experts(count, min(config.size(*_CHOSEN), count), one, one * each)
        parts.append(Part("mlp.gate", dim * count))
        parts.append(Part("mlp.shared_experts.up_proj", matrices * dim * _shared(config, width)))
    elif kind == "mlp" or not is_half:
        width = config.size("intermediate_size_mlp", default=0)  # Llama 4's other is its experts'
        width = width or config.size("intermediate_size", "ffn_hidden_size")
        parts.append(Part("mlp.up_proj", matrices * dim * width))
    read = sum(part.weights * config.formats.of(f"{path}.{part.module}").bytes for part in parts)
    cache = sum(part.cache for part in parts) / context
    return Stack(0.5 if is_half else 1, sum(part.weights for part in parts), read, cache, experts)


_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_CHOSEN = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_top_k", "top_k_experts")


def _is_sparse(config: ConfigFile, index: int) -> bool:
    fields = config.fields
    if isinstance(listed := fields.get("mlp_layer_types") or fields.get("moe_layer_freq"), list):
        return listed[index : index + 1] not in (["dense"], [0])
    first = config.size("first_k_dense_replace", "moe_layer_start_index", default=0)
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    is_listed = index in (fields.get("mlp_only_layers") or ())
    return index >= first and (index + 1) % step == 0 and not is_listed


def _shared(config: ConfigFile, width: int) -> int:
    """The width of the experts that every token passes through."""
    if "gemma" in config.model_type:  # a dense MLP runs beside its experts
        return config.size("intermediate_size")
    names = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    count = config.size(*names, default=int("llama4" in config.model_type))
    widths = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
    return config.size(*widths, "share_expert_dim", default=count * width)


def _mixer(config: ConfigFile, kind: str, context: int) -> Part:
    size, dim = config.size, config.size("hidden_size")
    heads = size("num_attention_heads")
    if kind in ("mamba", "linear_attention") and "mamba_num_heads" in config.fields:
        inner, state = size("mamba_num_heads") * size("mamba_head_dim"), size("ssm_state_size")
        weights = dim * (3 * inner + 2 * size("n_groups") * state)
        return Part("mixer.in_proj", weights, 8 * inner * state)  # float32, read and written
    if kind == "linear_attention" and "linear_key_head_dim" in config.fields:
        keys = size("linear_num_key_heads") * (state := size("linear_key_head_dim"))
        values = size("linear_num_value_heads") * size("linear_value_head_dim")
        return Part("linear_attn.out_proj", dim * (2 * keys + 3 * values), 8 * values * state)
    if "linear" in kind or "attention" not in kind:
        message = f"the {kind} layers of {config.name} are counted as attention"
        warnings.warn(message, RdkWarning, stacklevel=1)
    if "sliding" in kind:
        context = min(context, size("sliding_window", default=context))
    if latent := size("kv_lora_rank", default=0):
        plain, rotary, value = map(size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        queries, rank = heads * (plain + rotary), size("q_lora_rank", default=0)
        weights = rank * (dim + queries) if rank else dim * queries
        weights += dim * (latent + rotary + heads * value) + latent * heads * (plain + value)
        return Part("self_attn.o_proj", weights, 2 * (latent + rotary) * context)
    width = size("head_dim", default=dim // heads)
    shared = 2 * width * size("num_key_value_heads", "num_attention_groups", default=heads)
    gate = config.model_type.startswith(_GATED_QUERIES)
    return Part(
        "self_attn.o_proj", dim * ((2 + gate) * heads * width + shared), 2 * shared * context
    )
