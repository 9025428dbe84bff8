"""The tensors of a checkpoint that transformers has no class for."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor

from rdk.errors import RdkError
from rdk.models.loading import loading


def read_config(name: str) -> dict[str, Any]:
    """config.json as it stands: a drafter's may name an architecture that only engines know."""
    with loading("config", name):
        return dict(json.loads((_folder(name, "config.json") / "config.json").read_bytes()))


def read_tensors(name: str) -> dict[str, Tensor]:
    """Every tensor, from safetensors files or else from pytorch_model*.bin, without `model.`."""
    with loading("weights", name):
        if files := _files(name, "*.safetensors"):
            shards = [load_file(file) for file in files]
        elif files := _files(name, "pytorch_model*.bin"):
            shards = [_load_bin(file) for file in files]
        else:
            raise RdkError(f"{name} has no .safetensors or pytorch_model.bin file")
    return {key.removeprefix("model."): value for shard in shards for key, value in shard.items()}


def _load_bin(file: Path) -> dict[str, Tensor]:
    try:
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise RdkError(f"{file} is damaged, or holds more than tensors") from error


def _files(name: str, pattern: str) -> list[Path]:
    return sorted(_folder(name, pattern).glob(pattern))


def _folder(name: str, pattern: str) -> Path:
    return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=[pattern]))
