"""Loading a whole language model into transformers, quantised or not."""

from copy import deepcopy
from typing import Any, NamedTuple

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from rdk.errors import RdkError, first_line
from rdk.linear import use_in
from rdk.models.attention import use_grouped_attention
from rdk.models.checkpoint import Checkpoint
from rdk.models.packed import PackedHead, bytes_per_weight, unpacked
from rdk.models.placement import LoadOptions
from rdk.models.source import USE_AN_ENGINE, ModelSource, loading
from rdk.quantised import Quantised, Weight


class Loaded(NamedTuple):
    model: Any
    bytes_per_weight: float = 2  # in its layers, as an engine holds them


def load_model(source: ModelSource, options: LoadOptions) -> Loaded:
    with loading("weights", source.name):
        checkpoint = Checkpoint(source.name)
        if checkpoint.quantisation:
            loaded = _load_quantised(source, checkpoint, options)
        else:
            loaded = Loaded(_load(source, options))
    use_grouped_attention(model := loaded.model)
    use_in(model)
    try:
        (model if options.spread else model.to(options.device)).eval().requires_grad_(False)
    except torch.OutOfMemoryError as error:
        unpacks = " once its layers are unpacked" if checkpoint.quantisation else ""
        raise RdkError(
            f"{source.name} does not fit on {options.device}{unpacks}: use --device auto"
        ) from error
    return loaded


def _load(source: ModelSource, options: LoadOptions, **more: Any) -> Any:
    more["trust_remote_code"] = source.trusted
    return _from_pretrained(_auto_class(source), source.name, source, options, **more)


def _load_quantised(source: ModelSource, checkpoint: Checkpoint, options: LoadOptions) -> Loaded:
    """transformers lacks ModelOpt's formats, unpacks a head, and for fp8 wants a GPU's kernels."""
    try:
        weights = checkpoint.weights(options.dtype, as_stored=True)
    except RdkError as unknown:
        return Loaded(_leave_to_transformers(source, checkpoint, options, unknown))
    config = deepcopy(source.runnable_config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    with torch.device("meta"):  # an auto class takes no state dict, but can name the class
        empty = _auto_class(source).from_config(config, trust_remote_code=source.trusted)

    size, head = bytes_per_weight(weights), _take_head(weights, options)
    tied = getattr(empty.config, "tie_word_embeddings", False)
    state = {
        key: unpacked(x, options.device, options.dtype).cpu() if isinstance(x, Quantised) else x
        for key, x in weights.items()
        if not (head and tied and key.endswith("lm_head.weight"))  # as in the engines
    }
    model = _from_pretrained(
        type(empty), None, source, options, config=empty.config, state_dict=state
    )
    if head and not tied:
        bias = model.get_output_embeddings().bias
        model.set_output_embeddings(PackedHead(head.to(options.device), bias))
    return Loaded(model, size)


def _take_head(weights: dict[str, Weight], options: LoadOptions) -> Quantised | None:
    """If it is quantised. What it leaves in its place has its shape, and takes no memory."""
    key = min((key for key in weights if key.endswith("lm_head.weight")), key=len, default="")
    if not isinstance(head := weights.get(key), Quantised):
        return None
    weights[key] = torch.zeros((), dtype=options.dtype).expand(head.shape)
    return head


def _leave_to_transformers(
    source: ModelSource, checkpoint: Checkpoint, options: LoadOptions, unknown: RdkError
) -> Any:
    """It has more formats for layers, such as gpt-oss's MXFP4. The head must then be plain."""
    refusal = f"{source.name}: {unknown}"
    if any(key.startswith("lm_head.") and "scale" in key for key in checkpoint.tensors):
        raise RdkError(refusal) from unknown
    refusal += f". If its head is not quantised, {USE_AN_ENGINE}"
    known = checkpoint.quantisation.get("quant_method") in AUTO_QUANTIZER_MAPPING
    if not known or checkpoint.quantisation.get("transform_config"):
        raise RdkError(refusal) from unknown
    config = deepcopy(source.runnable_config)
    # Or for some formats it would fetch kernels from the hub, and run them.
    config.quantization_config = checkpoint.quantisation | {"dequantize": True}
    try:
        model = _load(source, options, config=config)
    except (ImportError, ValueError, RuntimeError, TypeError) as error:
        raise RdkError(f"{refusal}. transformers says: {first_line(error)}") from error
    if type(model.get_output_embeddings()) is not torch.nn.Linear:
        raise RdkError(refusal) from unknown
    return model


def _auto_class(source: ModelSource) -> Any:
    """Some models that also read images, such as Qwen3-VL and Mistral 3, have no causal class."""
    kind = type(source.runnable_config)
    sees = kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM


def _from_pretrained(
    model_class: Any, path: str | None, source: ModelSource, options: LoadOptions, **more: Any
) -> Any:
    device_map = "auto" if options.spread else None
    model, report = model_class.from_pretrained(
        path, dtype=options.dtype, device_map=device_map, output_loading_info=True, **more
    )
    # transformers fills missing weights with noise and drops scales, and only logs it.
    if missing := sorted(report["missing_keys"]):
        raise RdkError(f"{source.name} is not a whole causal language model: it lacks {missing[0]}")
    if path and (scales := sorted(k for k in report["unexpected_keys"] if "weight_scale" in k)):
        raise RdkError(f"{source.name} has {scales[0]}, but no quantization_config that covers it")
    return model
