"""EAGLE-3 (arXiv 2503.01840): one layer on three of the target's inner states, and its own head."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from rdk.errors import RdkError
from rdk.logits import Shaping
from rdk.models.causal import CausalLM, States
from rdk.models.drafter import OutputLayer
from rdk.models.eagle import EagleDrafter, check_made_for, decoder_stack, fill


class Eagle3Network(nn.Module):
    """Attention reads [embedding, state], each normed. The state before the last norm recurs."""

    def __init__(self, config: Mapping[str, Any], taps: int = 3) -> None:
        super().__init__()
        dim = config["hidden_size"]
        self.body = decoder_stack({**config, "num_hidden_layers": 1})
        layer = self.body.layers[0]
        for name in ("q_proj", "k_proj", "v_proj"):
            width = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * dim, width, bias=False))
        layer.hidden_norm, self.norm = (
            deepcopy(layer.input_layernorm),
            deepcopy(layer.input_layernorm),
        )
        self.fc = nn.Linear(taps * dim, dim, bias=False)
        self._norm_recurs = bool(config.get("norm_output"))

    def forward(
        self, embedded: Tensor, previous: Tensor, positions: Tensor, mask: Tensor, cache: Any
    ) -> States:
        layer = self.body.layers[0]
        state = previous if previous.shape[-1] == embedded.shape[-1] else self.fc(previous)
        both = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(state)], -1)
        rotary = self.body.rotary_emb(state, positions)
        state = state + layer.self_attn(both, rotary, mask, past_key_values=cache)[0]
        state = state + layer.mlp(layer.post_attention_layernorm(state))
        hidden = self.norm(state)
        return States(hidden, hidden if self._norm_recurs else state)


def is_eagle3(tensors: Mapping[str, Tensor]) -> bool:
    return any("hidden_norm" in key for key in tensors)


def load_eagle3(
    name: str, config: Mapping[str, Any], tensors: Mapping[str, Tensor], target: CausalLM
) -> EagleDrafter:
    config = {**config, **config.get("transformer_layer_config", {})}  # as speculators nests it
    tensors = {key.replace("midlayer.", "layers.0."): value for key, value in tensors.items()}
    extras = [
        key for key in tensors if key.startswith(("layers.1.", "fc_norm", "aux_norm", "input_norm"))
    ]
    if extra := next(iter(extras), config.get("norm_before_residual") and "norm_before_residual"):
        raise RdkError(
            f"{name} is an EAGLE-3 variant with {extra}: use `rdk build --engine sglang`"
        )
    check_made_for(name, target, hidden_size=config.get("hidden_size"))

    layers = target.config.num_hidden_layers
    after = (config.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids")
    taps = sorted({layer + 1 for layer in after} if after else {2, layers // 2, layers - 3})
    if len(taps) != (len(after) if after else 3) or not 0 <= taps[0] <= taps[-1] < layers:
        raise RdkError(
            f"{name} reads inner layers that {target.name}, with {layers}, does not have"
        )
    network = Eagle3Network(config, len(taps))
    fill(network, tensors, name)
    target.taps = taps

    size = target.config.vocab_size
    weight = tensors["lm_head.weight"] if "lm_head.weight" in tensors else target.head_weight()
    output = OutputLayer(
        weight.to(target.device, target.model.dtype),
        size,
        row_ids(tensors.get("d2t"), len(weight), size, name),
        Shaping(cap=config.get("final_logit_softcapping") or None),
    )
    return EagleDrafter(network, target, output, "EAGLE3")


def row_ids(d2t: Tensor | None, rows: int, vocab_size: int, name: str) -> Tensor | None:
    """The target's id for each row of a head, or None if row i is id i."""
    if d2t is None:
        if rows != vocab_size:
            raise RdkError(
                f"{name} has a head of {rows:,} rows for a vocabulary of {vocab_size:,}, and no "
                "d2t to say which tokens they are"
            )
        return None
    ids = d2t.cpu().long() + torch.arange(len(d2t))
    if len(ids) != rows or len(ids.unique()) != rows or ids.min() < 0 or ids.max() >= vocab_size:
        raise RdkError(
            f"the d2t of {name} does not give {rows:,} distinct ids below {vocab_size:,}"
        )
    return None if torch.equal(ids, torch.arange(vocab_size)) else ids
