"""EAGLE-3 (arXiv 2503.01840): one layer on three of the target's inner states, and its own head."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from rdk.drafters.drafter import needs_an_engine
from rdk.drafters.eagle import EagleDrafter
from rdk.drafters.layers import (
    check_layers,
    check_made_for,
    check_taps,
    decoder_stack,
    layer_settings,
)
from rdk.drafters.own_rows import EMBEDDING, HEAD, embedding_of, head_ids, head_of
from rdk.errors import RdkError, RdkWarning
from rdk.models.causal import CausalLM, States
from rdk.models.checkpoint import Checkpoint
from rdk.models.source import ModelSource
from rdk.output_layer import OutputLayer
from rdk.quantised import Weight

_OWN_TENSORS = r"(layers\.0\.hidden_norm|input_norm|fc_norm\.\d)\.weight"
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3Network(nn.Module):
    """Attention reads [embedding, state], each normed. The state before the last norm recurs."""

    def __init__(self, config: Mapping[str, Any], taps: int = 3) -> None:
        super().__init__()
        dim = config["hidden_size"]
        self.body = decoder_stack({**config, "num_hidden_layers": 1})
        layer, eps = self.body.layers[0], self.body.config.rms_norm_eps
        for name in ("q_proj", "k_proj", "v_proj"):
            width = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * dim, width, bias=False))
        layer.hidden_norm, self.norm = LlamaRMSNorm(dim, eps), LlamaRMSNorm(dim, eps)
        tap = config.get("target_hidden_size") or dim
        self.fc = nn.Linear(taps * tap, dim, bias=False) if taps else None
        whole, each = bool(taps and config.get("norm_before_fc")), bool(config.get("fc_norm"))
        self.input_norm = LlamaRMSNorm(taps * tap, eps) if whole else nn.Identity()
        self.fc_norm = nn.ModuleList(LlamaRMSNorm(tap, eps) for _ in range(taps * each))
        self._norm_recurs = bool(config.get("norm_output"))
        self._norm_stays = bool(config.get("norm_before_residual"))

    def forward(
        self, embedded: Tensor, previous: Tensor, positions: Tensor, mask: Tensor, cache: Any
    ) -> States:
        layer = self.body.layers[0]
        state = previous if previous.shape[-1] == embedded.shape[-1] else self._fused(previous)
        normed = layer.hidden_norm(state)
        both = torch.cat([layer.input_layernorm(embedded), normed], -1)
        rotary = self.body.rotary_emb(state, positions)
        attended = layer.self_attn(both, rotary, mask, cache)[0]
        state = (normed if self._norm_stays else state) + attended
        state = state + layer.mlp(layer.post_attention_layernorm(state))
        hidden = self.norm(state)
        return States(hidden, hidden if self._norm_recurs else state)

    def _fused(self, features: Tensor) -> Tensor:
        """The target's inner states, side by side, to one of the drafter's width."""
        assert self.fc is not None
        features = self.input_norm(features)
        if self.fc_norm:
            parts = zip(self.fc_norm, features.chunk(len(self.fc_norm), -1), strict=True)
            features = torch.cat([norm(part) for norm, part in parts], -1)
        fused: Tensor = self.fc(features)
        return fused


class Eagle3Drafter(EagleDrafter):
    def assemble(
        self, checkpoint: Checkpoint, weights: Mapping[str, Weight], target: CausalLM
    ) -> tuple[nn.Module, OutputLayer]:
        config = _config(checkpoint)
        self.taps = _taps(checkpoint, target.source)
        if config["hidden_size"] != config["target_hidden_size"]:
            self.embed = embedding_of(weights, target)
        return Eagle3Network(config, len(self.taps)), head_of(weights, checkpoint.name, target)

    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        if not EagleDrafter.recognises(checkpoint):
            return False
        named = "eagle3" in checkpoint.architecture.lower()
        return named or "layers.0.hidden_norm.weight" in checkpoint.tensors

    @staticmethod
    def check(checkpoint: Checkpoint, target: ModelSource) -> None:
        config, name = _config(checkpoint), checkpoint.name
        if any(key.startswith("layers.1.") for key in checkpoint.tensors):
            raise needs_an_engine(name, "has several layers, which the engines norm differently")
        check_layers(checkpoint, config, _OWN_TENSORS)
        width, theirs = config["hidden_size"], config["target_hidden_size"]
        check_made_for(name, {"hidden_size": theirs}, target, "hidden_size")
        head_ids(weights := checkpoint.weights(torch.float32), name, target)
        taps = _taps(checkpoint, target)
        if taps and len(taps) * theirs == width:
            raise needs_an_engine(name, "has a square fc, which vLLM applies and SGLang skips")
        if width != theirs and (lacking := {HEAD, EMBEDDING} - weights.keys()):
            raise RdkError(
                f"{name} lacks {min(lacking)}, and cannot borrow the target's: "
                f"it is {width} wide, and the target {theirs}"
            )
        if width != theirs and not taps:
            raise RdkError(f"{name} is {width} wide, and reads a last state of {theirs} unchanged")
        _warn_where_engines_differ(checkpoint, taps, target)


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    """speculators norms the residual unless it says otherwise."""
    config = layer_settings(checkpoint)
    config.setdefault("norm_before_residual", "speculators_model_type" in config)
    return config | {
        "target_hidden_size": config.get("target_hidden_size") or config.get("hidden_size"),
        "norm_before_fc": config.get("norm_before_fc") or "input_norm.weight" in checkpoint.tensors,
        "fc_norm": config.get("fc_norm") or "fc_norm.0.weight" in checkpoint.tensors,
    }


def _taps(checkpoint: Checkpoint, target: ModelSource) -> list[int]:
    """With none, it reads the target's last state."""
    if not (checkpoint.config.get("eagle_config") or {}).get("use_aux_hidden_state", True):
        return []
    named = _named_taps(checkpoint)
    return check_taps(checkpoint.name, named["SGLang"] or named["vLLM"] or _usual(target), target)


def _named_taps(checkpoint: Checkpoint) -> dict[str, list[int]]:
    """Each engine looks in one place. SGLang's names the layers before those of vLLM's."""
    nested = (checkpoint.config.get("eagle_config") or {}).get(_LAYER_IDS) or ()
    return {"SGLang": [i + 1 for i in nested], "vLLM": checkpoint.config.get(_LAYER_IDS) or []}


def _usual(target: ModelSource) -> list[int]:
    depth = target.runnable_config.get_text_config().num_hidden_layers
    return [2, depth // 2, depth - 3]


def _warn_where_engines_differ(
    checkpoint: Checkpoint, taps: list[int], target: ModelSource
) -> None:
    if "speculators_model_type" in checkpoint.config:
        return  # SGLang does not load this layout at all
    cures = {
        "SGLang": f'"eagle_config": {{"{_LAYER_IDS}": {[tap - 1 for tap in taps]}}}',
        "vLLM": f'"{_LAYER_IDS}": {taps}',
    }
    notes = [
        f"reads the inputs of layers {taps}, but {engine} ignores where it says so, and would give "
        f"it {theirs}: put {cures[engine]} into its config.json"
        for engine, named in _named_taps(checkpoint).items()
        if taps and (theirs := sorted(named or _usual(target))) != taps
    ]
    if checkpoint.config.get("norm_before_residual"):
        notes.append("sets norm_before_residual, which SGLang ignores: serve it in vLLM")
    for note in notes:
        warnings.warn(f"{checkpoint.name} {note}", RdkWarning, stacklevel=2)
