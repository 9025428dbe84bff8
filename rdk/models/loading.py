"""From a hub name or a folder to transformers objects, with errors that name the cause."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
)

from rdk.errors import RdkError, first_line
from rdk.kernels import linear
from rdk.models.attention import use_grouped_attention

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Report a failure to load `what` from the model `name` as an `RdkError`."""
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise RdkError(f"{name} is not a folder")
    try:
        yield
    except RdkError:
        raise
    except (
        OSError,
        ValueError,
        KeyError,
        ImportError,
        SafetensorError,
        pickle.PickleError,
    ) as error:
        if "trust_remote_code" in str(error):
            raise RdkError(
                f"{name} needs to run code of its own: --trust-remote-code allows it"
            ) from error
        raise RdkError(f"cannot load the {what} of {name}: {first_line(error)}") from error


@dataclass(frozen=True)
class Loading:
    device: torch.device
    dtype: torch.dtype
    spread: bool = False  # over all GPUs, and then the CPU
    trust_remote_code: bool = False

    @staticmethod
    def choose(device: str | None, dtype: str | None, trust_remote_code: bool = False) -> "Loading":
        """By default the GPU, if there is one, in bfloat16; else the CPU in float32."""
        place = choose_device(None if device == "auto" else device)
        dtype = dtype or ("float32" if place.type == "cpu" else "bfloat16")
        if dtype not in DTYPES:
            raise RdkError(f"unknown dtype {dtype!r}: choose from {', '.join(DTYPES)}")
        return Loading(place, DTYPES[dtype], device == "auto", trust_remote_code)


def choose_device(name: str | None) -> torch.device:
    """The named device, or else the GPU when there is one: under torchrun, this rank's."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda" and torch.cuda.is_available():
        name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RdkError(f"device {name!r} is not available: {first_line(error)}") from error


def load_config(name: str, trust_remote_code: bool = False) -> Any:
    """Of a model type that only an engine knows, the fields of config.json as they stand."""
    with loading("config", name):
        fields = PreTrainedConfig.get_config_dict(name)[0]
        if not fields or fields.get("model_type") in CONFIG_MAPPING or "auto_map" in fields:
            return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        text = fields | (fields.get("text_config") or {})
        kept = ("vocab_size", "eos_token_id", "max_position_embeddings", "dtype", "torch_dtype")
        if "vocab_size" not in text:
            raise RdkError(f"the config.json of {name} gives no vocab_size")
        return PreTrainedConfig(**{key: text[key] for key in kept if key in text})


def own_dtype(name: str, trust_remote_code: bool) -> str:
    """The dtype in which an engine runs the model by default."""
    config = load_config(name, trust_remote_code)
    dtype = config.get_text_config().dtype or config.dtype
    # Engines run float32 checkpoints in 16 bits, and Gemma overflows in float16.
    is_bfloat16 = dtype == torch.bfloat16 or (
        dtype != torch.float16 and "gemma" in config.model_type
    )
    return "bfloat16" if is_bfloat16 else "float16"


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    with loading("tokenizer", name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    # Given a folder with no tokenizer files, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise RdkError(f"{name} has no tokenizer files")
    return tokenizer


def load_causal_lm(name: str, options: Loading) -> Any:
    with loading("weights", name):
        model, report = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=options.dtype,
            device_map="auto" if options.spread else None,
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
        )
    # transformers fills missing weights with noise, and only logs it.
    if missing := sorted(report["missing_keys"]):
        raise RdkError(f"{name} is not a whole causal language model: it lacks {missing[0]}")
    use_grouped_attention(model)
    linear.use_in(model)
    try:
        return (model if options.spread else model.to(options.device)).eval().requires_grad_(False)
    except torch.OutOfMemoryError as error:
        raise RdkError(f"{name} does not fit on {options.device}: use --device auto") from error
