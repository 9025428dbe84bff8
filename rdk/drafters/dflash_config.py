"""What a DFlash checkpoint's config says, in its authors' layout or in speculators'."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rdk.drafters.drafter import needs_an_engine
from rdk.drafters.kinds import DFLASH, TreeShape
from rdk.drafters.layers import check_layers, layer_settings, settings_of
from rdk.errors import RdkError
from rdk.logit_transform import LogitTransform
from rdk.models.checkpoint import Checkpoint

_PLAIN = ("DFlashDraftModel", "DFlashSpeculator", "")
_FULL, _SLIDING = "full_attention", "sliding_attention"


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
        config = layer_settings(checkpoint) | _nested(checkpoint)
        if "speculators_model_type" in config:  # as vLLM reads it, for SGLang does not
            config["causal"] = not config.get("sliding_window_non_causal", True)
            inputs = config.get("aux_hidden_state_layer_ids") or ()
            config["target_layer_ids"] = [layer - 1 for layer in inputs]
        _refuse_variants(checkpoint, config)
        if (mask_id := config.get("mask_token_id")) not in range(config.get("vocab_size") or 0):
            raise RdkError(f"{checkpoint.name} needs a token for its mask_token_id, not {mask_id}")
        scale = config.get("output_multiplier") or config.get("logit_scale") or 1
        transform = LogitTransform(scale, config.get("final_logit_softcapping") or None)
        reach = _reach(checkpoint.name, config)
        return DFlashConfig(config, config["mask_token_id"], _idle(config), reach, transform)

    def taps(self, depth: int) -> list[int]:
        """It names the layers whose outputs it reads. By default they are evenly spread."""
        count = self.layers["num_hidden_layers"]
        spread = [round(1 + i * (depth - 4) / max(count - 1, 1)) for i in range(count)]
        outputs = self.layers.get("target_layer_ids") or (spread if count > 1 else [depth // 2])
        return [layer + 1 for layer in outputs]


def is_dflash(checkpoint: Checkpoint) -> bool:
    """Or a variant that engines serve as one, such as DFlash2. DSpark has a method of its own."""
    names = f"{checkpoint.architecture} {checkpoint.config.get('speculators_model_type')}".lower()
    return ("dflash" in names or "dflash_config" in checkpoint.config) and "dspark" not in names


def block_shape(checkpoint: Checkpoint) -> TreeShape:
    """The chain that it was trained to draft, whatever its variant."""
    config = settings_of(checkpoint) | _nested(checkpoint)
    steps = (config.get("block_size") or TreeShape.usual_for(DFLASH).tokens) - _idle(config)
    return TreeShape(steps, 1, steps + 1)


def _nested(checkpoint: Checkpoint) -> dict[str, Any]:
    return dict(checkpoint.config.get("dflash_config") or {})


def _idle(config: dict[str, Any]) -> int:
    return int(not config.get("sample_from_anchor"))


def _refuse_variants(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    """DFlash2 and its like have more parts. Some keep the plain name, so the tensors count too."""
    if (kind := config.get("speculators_model_type", "dflash")) != "dflash":
        raise needs_an_engine(checkpoint.name, f"is a {kind}, and no plain DFlash")
    if checkpoint.architecture not in _PLAIN:
        raise needs_an_engine(
            checkpoint.name, f"is a {checkpoint.architecture}, and no plain DFlash"
        )
    if not config.get("use_aux_hidden_state", True):
        raise needs_an_engine(checkpoint.name, "reads none of the target's inner layers")
    check_layers(checkpoint, config, r"hidden_norm\.weight")


def _reach(name: str, config: dict[str, Any]) -> list[Reach]:
    """Unless the config says otherwise, just the layers that it lists as sliding are causal."""
    count = config.get("num_hidden_layers", 0)
    kinds = config.get("layer_types") or [_FULL] * count
    if not 0 < count <= len(kinds) or set(kinds) - {_FULL, _SLIDING}:
        raise RdkError(f"{name} has {count} layers, each {_FULL} or {_SLIDING}, but lists {kinds}")
    listed = [kind == _SLIDING for kind in kinds]
    sliding = [True] * count if config.get("use_swa") and not any(listed) else listed
    window = config.get("swa_window_size") or config.get("sliding_window")
    if any(sliding) and not window:
        raise RdkError(f"{name} has sliding layers, but no sliding_window")
    said = next((config[k] for k in ("is_causal", "causal") if config.get(k) is not None), None)
    return [
        Reach(window if sliding[i] else None, listed[i] if said is None else bool(said))
        for i in range(count)
    ]
