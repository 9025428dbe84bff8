"""EAGLE-3 (arXiv 2503.01840): one layer on three of the target's inner states, and its own head."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from rdk.drafters.eagle import EagleDrafter
from rdk.drafters.layers import check_made_for, decoder_stack, head_of
from rdk.errors import RdkError
from rdk.models.causal import CausalLM, States
from rdk.models.checkpoint import Checkpoint
from rdk.models.source import ModelSource
from rdk.output_layer import OutputLayer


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
        layer.hidden_norm = deepcopy(layer.input_layernorm)
        self.norm = deepcopy(layer.input_layernorm)
        self.fc = nn.Linear(taps * (config.get("target_hidden_size") or dim), dim, bias=False)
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


class Eagle3Drafter(EagleDrafter):
    def assemble(self, checkpoint: Checkpoint, target: CausalLM) -> tuple[nn.Module, OutputLayer]:
        config, tensors, name = _config(checkpoint), checkpoint.tensors, checkpoint.name
        layers = target.config.num_hidden_layers
        after = (config.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids")
        self.taps = taps = sorted({i + 1 for i in after} if after else {2, layers // 2, layers - 3})
        if len(taps) != (len(after) if after else 3) or not 0 <= taps[0] <= taps[-1] < layers:
            raise RdkError(f"{name} reads inner layers that {target.name}, with {layers}, lacks")
        output = head_of(checkpoint, target)
        if config["hidden_size"] != target.config.hidden_size:  # then it can borrow nothing
            if not {"lm_head.weight", "embed_tokens.weight"} <= tensors.keys():
                raise RdkError(f"{name} has a width of its own, but no embedding or no head")
            own = tensors["embed_tokens.weight"].to(output.device, output.dtype)
            self.embed = nn.Embedding.from_pretrained(own)
        return Eagle3Network(config, len(taps)), output

    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        mark = "layers.0.hidden_norm.weight"
        return EagleDrafter.recognises(checkpoint) and mark in checkpoint.tensors

    @staticmethod
    def check(checkpoint: Checkpoint, target: ModelSource) -> None:
        config, name = _config(checkpoint), checkpoint.name
        unknown = ("layers.1.", "fc_norm", "aux_norm", "input_norm")
        extras = [key for key in checkpoint.tensors if key.startswith(unknown)]
        if extras := extras + ["norm_before_residual"] * bool(config.get("norm_before_residual")):
            raise RdkError(f"{name} is an EAGLE-3 with {extras[0]}: use `--engine sglang`")
        check_made_for(name, {"hidden_size": config["target_hidden_size"]}, target, "hidden_size")


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.settings
    width = config.get("target_hidden_size") or config.get("hidden_size")
    return config | {"target_hidden_size": width}
