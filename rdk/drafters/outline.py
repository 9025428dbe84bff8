"""What two configs tell of a target and its drafter: the kind, the sizes and the head."""

import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rdk.drafters.kinds import DFLASH, KINDS, MTP, SMALL, TreeShape
from rdk.errors import RdkError, RdkWarning
from rdk.models.config_file import ConfigFile
from rdk.models.sizes import stack_of
from rdk.models.stack import Stack
from rdk.models.stated_formats import PLAIN, Format

_MTP_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
_UNSTATED_MTP = ("qwen3_next", "mimo_v2")  # their configs do not mention the layers that they have
_SPECULATORS_TAPS = "aux_hidden_state_layer_ids"
STAND_IN = "DRAFT"  # the name of a drafter that the user has yet to find


@dataclass(frozen=True)
class Outline:
    target: ConfigFile
    draft: ConfigFile  # for an MTP layer, the target's or a copy of it
    kind: str

    @staticmethod
    def of(model: str, draft: str | None, kind: str | None = None) -> "Outline":
        """If the `kind` is known, the pair is taken on trust."""
        target = ConfigFile.of(model)
        if kind is not None:
            return Outline(target, ConfigFile.of(draft) if draft else target, kind)
        _check_target(target)
        if draft in (None, model) and mtp_layers(target):
            return Outline(target, target, MTP)
        if draft is None:
            _warn(f"{model} has no MTP layer: with no --draft, a usual EAGLE drafter stands in")
            return Outline(target, _usual_eagle(target), "EAGLE")
        outline = Outline(target, own := ConfigFile.of(draft), _kind(own, target))
        outline._check()
        return outline

    @property
    def is_assistant(self) -> bool:
        """Gemma 4's, which is narrower than its target and has several layers."""
        return "backbone_hidden_size" in self.draft.fields

    @property
    def usual_shape(self) -> TreeShape:
        if self.kind != DFLASH:
            return TreeShape.usual_for(self.kind)
        block = self.draft.size("block_size", default=TreeShape.usual_for(DFLASH).tokens)
        steps = block - (not self.draft.fields.get("sample_from_anchor"))
        return TreeShape(steps, 1, steps + 1)

    @property
    def head_shape(self) -> tuple[int, int]:
        rows = self.draft.size("draft_vocab_size", default=self.target.size("vocab_size"))
        return rows, self.draft.size("hidden_size")

    @property
    def head_format(self) -> Format:
        is_own = (
            self.kind == SMALL or self.is_assistant or self.draft.fields.get("draft_vocab_size")
        )
        return (self.draft if is_own else self.target).head_format

    def target_stack(self, context: int) -> Stack:
        head = self.target.size("vocab_size") * self.target.size("hidden_size")
        own = Stack(0, head, head * self.target.head_format.bytes)
        return stack_of(self.target, context) + own

    def drafter_stack(self, context: int) -> Stack:
        if self.kind == SMALL:
            return stack_of(self.draft, context)
        draft, dim = self.draft, self.head_shape[1]
        joining = 2 * dim**2  # the weights that join a token's embedding and a state
        if self.kind == MTP and not self.is_assistant:
            layer = stack_of(self.target, context, [self.target.size("num_hidden_layers")])
            return layer + Stack(0, joining, joining * PLAIN.bytes)
        if self.kind == "EAGLE3":  # its attention reads both. Its `fc` runs only once in a cycle
            heads = draft.size("num_attention_heads")
            all_heads = heads + 2 * draft.size("num_key_value_heads", default=heads)
            joining = dim * all_heads * draft.size("head_dim", default=dim // heads)
        elif self.kind == DFLASH:
            taps = draft.fields.get("target_layer_ids") or draft.fields.get(_SPECULATORS_TAPS)
            joining = dim**2 * (len(taps) if taps else draft.size("num_hidden_layers"))
        # As a copy of the target's, its config may list experts and kinds of layer that it lacks.
        own = {k: x for k, x in draft.fields.items() if "expert" not in k and k != "layer_types"}
        layers = stack_of(replace(draft, fields=own), context)
        return layers + Stack(0, joining, joining * layers.bytes / layers.weights)

    def _check(self) -> None:
        widths = ("target_hidden_size", "backbone_hidden_size", "hidden_size")
        pairs = {} if self.kind == SMALL else {"hidden_size": self.draft.size(*widths)}
        if self.kind in (SMALL, "EAGLE", MTP):  # the others may be padded differently
            pairs["vocab_size"] = self.draft.size("vocab_size")
        for key, own in pairs.items():
            if own != (wanted := self.target.size(key)):
                raise RdkError(
                    f"{self.draft.name} is not for {self.target.name}: "
                    f"its {key} is {own:,}, not {wanted:,}"
                )


def mtp_layers(config: ConfigFile) -> int:
    return config.size(*_MTP_LAYERS, default=int(config.model_type.startswith(_UNSTATED_MTP)))


def _check_target(target: ConfigFile) -> None:
    name = target.architecture
    if re.search("Eagle3?$|^Eagle3|DraftModel$|Speculator$", name):
        raise RdkError(f"{target.name} is a drafter: name its target first, and give it as --draft")
    if target.fields.get("is_encoder_decoder") or re.search("MaskedLM$|Classification$", name):
        raise RdkError(f"{target.name} is a {name}, and no causal language model")


def _kind(draft: ConfigFile, target: ConfigFile) -> str:
    names = f"{draft.architecture} {draft.fields.get('speculators_model_type')}".lower()
    names += " dflash" * ("dflash_config" in draft.fields)
    names += " eagle3" * ("draft_vocab_size" in draft.fields)
    known = {"dspark": None, "medusa": None, "dflash": DFLASH, "eagle3": "EAGLE3", "eagle": "EAGLE"}
    known |= dict.fromkeys(["nextn", "mtp", "assistant"], MTP)
    known |= {"forcausallm": SMALL, "forconditionalgeneration": SMALL, "lmheadmodel": SMALL}
    kind = next((kind for mark, kind in known.items() if mark in names), None)
    if kind is None and draft.architecture:
        raise RdkError(f"{draft.name} is a {draft.architecture}: RDK serves {', '.join(KINDS)}")
    # Many EAGLE drafters name their target's architecture.
    depth, width = draft.size("num_hidden_layers"), draft.size("hidden_size")
    if kind not in (SMALL, None) or depth > 4 or width != target.size("hidden_size"):
        return kind or SMALL
    if keys := _tensor_names(draft.name):
        is_eagle = any(key.removeprefix("model.").startswith(("fc.", "eagle_fc.")) for key in keys)
        return "EAGLE3" if "hidden_norm" in str(keys) else "EAGLE" if is_eagle else SMALL
    _warn(f"{draft.name} is taken for an EAGLE drafter: it is shallow, and as wide as its target")
    return "EAGLE"


def _tensor_names(name: str) -> list[str]:
    """If its weights are here anyway."""
    try:
        with safe_open(Path(name, "model.safetensors"), "numpy") as file:
            return list(file.keys())
    except (OSError, SafetensorError):
        return []


def _usual_eagle(target: ConfigFile) -> ConfigFile:
    """One layer with Llama 3's proportions."""
    dim = target.size("hidden_size")
    sizes = dict(hidden_size=dim, intermediate_size=7 * dim // 2, num_hidden_layers=1)
    heads = dict(num_attention_heads=4, num_key_value_heads=1)
    return ConfigFile(STAND_IN, "LlamaForCausalLMEagle", "llama", sizes | heads)


def _warn(message: str) -> None:
    warnings.warn(message, RdkWarning, stacklevel=3)
