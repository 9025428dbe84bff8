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

from rdk.errors import RdkError
from rdk.models.source import loading


class Checkpoint:
    def __init__(self, name: str) -> None:
        self.name = name
        with loading("config", name):
            path = self._folder("config.json") / "config.json"
            self.config: dict[str, Any] = dict(json.loads(path.read_bytes()))
        self.architecture: str = next(iter(self.config.get("architectures") or ()), "")

    @property
    def settings(self) -> dict[str, Any]:
        """The config, with that of the layers, which speculators nests."""
        return self.config | (self.config.get("transformer_layer_config") or {})

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """From safetensors files, or else from pytorch_model*.bin."""
        with loading("weights", self.name):
            for pattern, load in (("*.safetensors", load_file), ("pytorch_model*.bin", _load_bin)):
                if shards := [load(file) for file in sorted(self._folder(pattern).glob(pattern))]:
                    return {plain_name(key): x for shard in shards for key, x in shard.items()}
        raise RdkError(f"{self.name} has no .safetensors or pytorch_model.bin file")

    def _folder(self, pattern: str) -> Path:
        local = Path(self.name).is_dir()
        return Path(self.name if local else snapshot_download(self.name, allow_patterns=[pattern]))


def plain_name(key: str) -> str:
    """One spelling for the several that published drafters use."""
    return key.removeprefix("model.").replace("eagle_fc.", "fc.").replace("midlayer.", "layers.0.")


def _load_bin(file: Path) -> dict[str, Tensor]:
    try:
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise RdkError(f"{file} is damaged, or holds more than tensors") from error
