"""A checkpoint as it lies on disk: a drafter's may be one that transformers has no class for."""

import json
import pickle
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import cached_file

from rdk.errors import RdkError
from rdk.models.packed import weights_of
from rdk.models.source import loading, optional_file
from rdk.quantised import Weight

_SPELLINGS = {
    "eagle_fc.": "fc.",
    "midlayer.": "layers.0.",
    **{f"aux_norm_{part}.": f"fc_norm.{i}." for i, part in enumerate(("low", "mid", "high"))},
}


class Checkpoint:
    def __init__(self, name: str) -> None:
        self.name = name
        with loading("config", name):
            self.config = _read_json(
                Path(cached_file(name, "config.json") or f"{name}/config.json")
            )
        self.architecture: str = next(iter(self.config.get("architectures") or ()), "")

    @cached_property
    def quantisation(self) -> dict[str, Any]:
        """Its `quantization_config`, which older ModelOpt checkpoints keep in a file apart."""
        with loading("quantization_config", self.name):
            for config in (self.config, self.config.get("text_config") or {}):
                if stated := config.get("quantization_config"):
                    return dict(stated)
            file = optional_file(self.name, "hf_quant_config.json")
            return _read_json(file) | {"quant_method": "modelopt"} if file else {}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {plain_name(key): tensor for key, tensor in self._stored.items()}

    def weights(self, dtype: torch.dtype, *, as_stored: bool = False) -> dict[str, Weight]:
        """With each quantised layer as one weight, under plain names unless `as_stored`."""
        return weights_of(self._stored if as_stored else self.tensors, self.quantisation, dtype)

    @cached_property
    def _stored(self) -> dict[str, Tensor]:
        """From safetensors files, or else from pytorch_model*.bin."""
        with loading("weights", self.name):
            for patterns in (self._shards(), ["*.safetensors"], ["pytorch_model*.bin"]):
                folder = self._folder(*patterns)
                if files := [file for pattern in patterns for file in sorted(folder.glob(pattern))]:
                    load = load_torch_file if files[0].suffix == ".bin" else load_file
                    return {key: x for file in files for key, x in dict(load(file)).items()}
        raise RdkError(f"{self.name} has no .safetensors or pytorch_model.bin file")

    def _shards(self) -> list[str]:
        """Those that transformers would read: some repositories hold a second copy beside them."""
        index = optional_file(self.name, "model.safetensors.index.json")
        return (
            sorted({*_read_json(index)["weight_map"].values()}) if index else ["model.safetensors"]
        )

    def _folder(self, *patterns: str) -> Path:
        local = Path(self.name).is_dir()
        return Path(
            self.name if local else snapshot_download(self.name, allow_patterns=[*patterns])
        )


def plain_name(key: str) -> str:
    """One spelling for the several that published drafters use."""
    key = key.removeprefix("model.")
    for theirs, ours in _SPELLINGS.items():
        key = key.replace(theirs, ours)
    return key


def load_torch_file(file: Path) -> Any:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise RdkError(f"{file} is damaged, or holds more than tensors") from error


def _read_json(file: Path) -> dict[str, Any]:
    if not isinstance(content := json.loads(file.read_bytes()), dict):
        raise RdkError(f"{file} holds no JSON object")
    return content
