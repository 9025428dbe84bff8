"""Settling what keeps a published draft from starting. The target's output cannot change."""

import logging
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cache
from typing import Any

from torch import Tensor

from rdk.errors import RdkError
from rdk.serving.hooks import around

logger = logging.getLogger(__name__)

_FAMILIES = ("Llama", "Qwen2", "Qwen3")
_EAGLE3_NAMES = (*(f"{family}ForCausalLM" for family in _FAMILIES), "Eagle3LlamaForCausalLM")
_target: ContextVar[Any] = ContextVar("target", default=None)  # while a draft's config is made


def settled(make_config: Callable[[], Any], target: Any) -> Any:
    """The draft's `ModelConfig`, made to suit the target's."""
    token = _target.set(target)
    try:
        config = make_config()
    finally:
        _target.reset(token)
    # It shares the target's states, embedding and head. A standalone draft shares nothing.
    if config.dtype != target.dtype and config.speculative_algorithm != "STANDALONE":
        _note(f"the draft runs in the target's {target.dtype}, not in its own {config.dtype}")
        config.dtype = config.hf_text_config.dtype = target.dtype
    return config


def is_settling() -> bool:
    return _target.get() is not None


def adopt(config: Any) -> None:
    """Published drafts often keep their target's architecture and tied embeddings.

    With none of our flags in use, only Qwen3's EAGLE drafts are adopted: SGLang has no class.
    """
    hf, asked = config.hf_config, is_settling()
    name, algorithm = hf.architectures[0], config.speculative_algorithm
    family = name.removesuffix("Eagle").removesuffix("ForCausalLM")
    if asked and algorithm == "EAGLE3" and name in (*_EAGLE3_NAMES, "LlamaForCausalLMEagle3"):
        from sglang.srt.models.llama_eagle3 import LlamaForCausalLMEagle3

        hf.architectures[0] = LlamaForCausalLMEagle3.__name__
        hf.draft_vocab_size = getattr(hf, "draft_vocab_size", None)
        _hook_loading(LlamaForCausalLMEagle3, _load_eagle3)
    elif family in (_FAMILIES if asked else ["Qwen3"]) and (
        name.endswith("Eagle") or (algorithm == "EAGLE" and hf.num_hidden_layers <= 4)
    ):
        hf.architectures[0] = f"{family}ForCausalLMEagle"
        _hook_loading(_eagle_class(family), _load_eagle)
    else:
        return
    if asked and (name != hf.architectures[0] or hf.tie_word_embeddings):
        _note(f"the draft, a {name}, loads as a {hf.architectures[0]} with an untied head")
    hf.tie_word_embeddings = False  # it gets the target's embedding, tied or not


def stretch_context(config: Any) -> None:
    """A draft may run past the positions that it was trained on: it then only guesses worse."""
    from sglang.srt.configs.model_config import get_context_length  # its home differs by version

    hf, target = config.hf_text_config, _target.get()
    if target is None or (own := get_context_length(hf)) >= target.context_len:
        return
    if not getattr(hf, "rope_parameters", None):
        raise RdkError(f"the draft has only {own:,} positions: give --context-length {own}")
    _note(f"the draft's context of {own:,} tokens is raised to the target's {target.context_len:,}")
    hf.max_position_embeddings = target.context_len


@cache  # SGLang makes the draft's config several times
def _note(what: str) -> None:
    logger.warning("RDK: %s", what)


@cache
def _hook_loading(model: type, hook: Callable[..., None]) -> None:
    around(model, "load_weights", hook)


def _eagle_class(family: str) -> type:
    from sglang.srt.models.llama_eagle import LlamaForCausalLMEagle
    from sglang.srt.models.qwen2_eagle import Qwen2ForCausalLMEagle
    from sglang.srt.models.registry import ModelRegistry

    from rdk.sglang.qwen3_eagle import Qwen3ForCausalLMEagle

    ModelRegistry.models.setdefault(Qwen3ForCausalLMEagle.__name__, Qwen3ForCausalLMEagle)
    classes = [LlamaForCausalLMEagle, Qwen2ForCausalLMEagle, Qwen3ForCausalLMEagle]
    return classes[_FAMILIES.index(family)]


def _load_eagle(original: Any, model: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Under the names that SGLang expects. It would leave a missing bias random."""
    from rdk.models.checkpoint import plain_name

    unused = ("lm_head.", "norm.", "layers.0.input_layernorm.")
    named = {plain_name(name): weight for name, weight in weights}
    if not hasattr(model, "_rdk_loaded"):  # a later weight update may bring only some tensors
        model._rdk_loaded = True
        if "fc.weight" not in named:
            raise RdkError("this draft has no fc or eagle_fc weight, so it is no EAGLE checkpoint")
        if "fc.bias" not in named:
            _note("the draft has no fc.bias, so it is zero")
            model.model.fc.bias.data.zero_()
    original(model, [item for item in named.items() if not item[0].startswith(unused)])


def _load_eagle3(original: Any, model: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
    """A checkpoint with no head of its own takes the target's, whatever its config says."""
    named = dict(weights)
    if not hasattr(model, "_rdk_loaded"):
        model._rdk_loaded = True
        model.load_lm_head_from_target = not any("lm_head" in name for name in named)
    original(model, named.items())
