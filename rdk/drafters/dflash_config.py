"""What a DFlash checkpoint's config says, in its authors' layout or in speculators'."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rdk.drafters.drafter import only_an_engine_runs
from rdk.drafters.kinds import DFLASH, TreeShape
from rdk.errors import RdkError
from rdk.logit_transform import LogitTransform
from rdk.models.checkpoint import Checkpoint

_PLAIN = ("DFlashDraftModel", "DFlashSpeculator")
_KNOWN_TENSORS = re.compile(
    r"d2t|t2d|(fc|hidden_norm|norm|embed_tokens|lm_head|verifier_\w+)\.\w+"
    r"|layers\.\d+\.(self_attn\.([qkvo]_proj|[qk]_norm)|mlp\.\w+_proj)\.\w+"
    r"|layers\.\d+\.(input|post_attention)_layernorm\.weight"
)
# Settings that change the arithmetic and leave no trace in the tensors, with plain DFlash's values.
_USUAL = {
    "use_gemma_norm": False,
    "attention_value_scale": 1,
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "partial_rotary_factor": 1,
    "use_aux_hidden_state": True,
}


class Reach(NamedTuple):
    """Of one layer's attention."""

    window: int | None
    causal: bool  # within the block

    def covers(self, back: Tensor) -> Tensor:
        """Whether a query sees keys that lie so many positions before it."""
        near = back.abs() < self.window if self.window else torch.ones_like(back, dtype=torch.bool)
        return near & (back >= 0) if self.causal else near


@dataclass(frozen=True)
class DFlashConfig:
    layers: dict[str, Any]  # every setting, on one level
    mask_id: int
    idle: int  # 1 if the block's first token, the last one verified, drafts nothing
    reach: list[Reach]
    transform: LogitTransform

    @staticmethod
    def of(checkpoint: Checkpoint) -> "DFlashConfig":
        config = _settings(checkpoint)
        if "speculators_model_type" in config:  # as vLLM reads it, for SGLang does not
            config["causal"] = not config.get("sliding_window_non_causal", True)
            inputs = config.get("aux_hidden_state_layer_ids") or ()
            config["target_layer_ids"] = [layer - 1 for layer in inputs]
        if unknown := _unknown_part(checkpoint, config):
            raise only_an_engine_runs(checkpoint.name, f"no plain DFlash: it has {unknown}")
        if (mask_id := config.get("mask_token_id")) is None:
            raise RdkError(f"the config.json of {checkpoint.name} gives no mask_token_id")
        scale = config.get("output_multiplier") or config.get("logit_scale") or 1
        transform = LogitTransform(scale, config.get("final_logit_softcapping") or None)
        return DFlashConfig(config, mask_id, _idle(config), _reach(config), transform)

    def taps(self, depth: int) -> list[int]:
        """It names the layers whose outputs it reads. By default they are evenly spread."""
        count = self.layers["num_hidden_layers"]
        spread = [round(1 + i * (depth - 4) / max(count - 1, 1)) for i in range(count)]
        outputs = self.layers.get("target_layer_ids") or (spread if count > 1 else [depth // 2])
        return sorted(layer + 1 for layer in outputs)


def is_dflash(checkpoint: Checkpoint) -> bool:
    """Or a variant that engines serve as one, such as DFlash2. DSpark has a method of its own."""
    names = f"{checkpoint.architecture} {checkpoint.config.get('speculators_model_type')}".lower()
    return ("dflash" in names or "dflash_config" in checkpoint.config) and "dspark" not in names


def block_shape(checkpoint: Checkpoint) -> TreeShape:
    """The chain that it was trained to draft, whatever its variant."""
    config = _settings(checkpoint)
    steps = (config.get("block_size") or TreeShape.usual_for(DFLASH).tokens) - _idle(config)
    return TreeShape(steps, 1, steps + 1)


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.settings | dict(checkpoint.config.get("dflash_config") or {})


def _idle(config: dict[str, Any]) -> int:
    return int(not config.get("sample_from_anchor"))


def _unknown_part(checkpoint: Checkpoint, config: dict[str, Any]) -> str | None:
    if (kind := config.get("speculators_model_type", "dflash")) != "dflash":
        return f"the type {kind}"
    if checkpoint.architecture not in _PLAIN:
        return f"the architecture {checkpoint.architecture}"
    config = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    for key, usual in _USUAL.items():
        if config.get(key) not in (None, usual):
            return f"{key} = {config[key]}"
    return next((key for key in checkpoint.tensors if not _KNOWN_TENSORS.fullmatch(key)), None)


def _reach(config: dict[str, Any]) -> list[Reach]:
    """Unless the config says otherwise, just the layers that it lists as sliding are causal."""
    count = config["num_hidden_layers"]
    listed = [kind == "sliding_attention" for kind in config.get("layer_types") or [""] * count]
    sliding = [True] * count if config.get("use_swa") and not any(listed) else listed
    window = config.get("swa_window_size") or config.get("sliding_window")
    said = next((config[k] for k in ("is_causal", "causal") if config.get(k) is not None), None)
    return [
        Reach(window if sliding[i] else None, listed[i] if said is None else bool(said))
        for i in range(count)
    ]
