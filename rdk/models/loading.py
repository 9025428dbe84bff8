"""From a hub name or a folder to transformers objects, with errors that name the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rdk.errors import RdkError, first_line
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
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise RdkError(f"cannot load the {what} of {name}: {first_line(error)}") from error


def choose_device(name: str | None) -> torch.device:
    """The named device, or else the GPU when there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RdkError(f"device {name!r} is not available: {first_line(error)}") from error


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """The named dtype, or else float32 on the CPU and bfloat16 elsewhere."""
    if name is None:
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    if name not in DTYPES:
        raise RdkError(f"unknown dtype {name!r}: choose from {', '.join(DTYPES)}")
    return DTYPES[name]


def load_config(name: str) -> Any:
    with loading("config", name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    with loading("tokenizer", name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Given a folder with no tokenizer files, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise RdkError(f"{name} has no tokenizer files")
    return tokenizer


def load_causal_lm(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    with loading("weights", name):
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    # transformers fills missing weights with noise, and only logs it.
    if missing := sorted(report["missing_keys"]):
        raise RdkError(f"{name} is not a whole causal language model: it lacks {missing[0]}")
    use_grouped_attention(model)
    return model.to(device).eval().requires_grad_(False)
