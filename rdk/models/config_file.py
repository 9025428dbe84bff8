"""A model's config.json, read without torch or transformers, which take seconds to import."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rdk.arguments import check_model
from rdk.errors import RdkError, first_line
from rdk.models.stated_formats import HEAD, PLAIN, Format, Formats

_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
_DRAFTERS = ("transformer_layer_config", "dflash_config")
_NEEDED = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")


@dataclass(frozen=True)
class ConfigFile:
    name: str
    architecture: str
    model_type: str
    fields: dict[str, Any]  # those of its language model, on one level with the others

    @staticmethod
    def of(name: str) -> "ConfigFile":
        check_model(name)
        if (outer := _json(name, "config.json")) is None:
            raise RdkError(f"{name} has no config.json")
        fields = outer
        for key in (*_NESTED, *_DRAFTERS):
            if isinstance(inner := fields.get(key), dict):
                fields = fields | {key: x for key, x in inner.items() if x is not None}
        if not all(key in fields for key in _NEEDED):
            fields = _defaults(name, outer) | fields
        if not fields.get("quantization_config") and (old := _json(name, "hf_quant_config.json")):
            modelopt = {"quant_method": "modelopt", **old.get("quantization", old)}
            fields = fields | {"quantization_config": modelopt}
        architecture = str(next(iter(outer.get("architectures") or ()), ""))
        return ConfigFile(name, architecture, str(outer.get("model_type") or ""), fields)

    @cached_property
    def formats(self) -> Formats:
        return Formats(self.name, self.fields.get("quantization_config"))

    @property
    def head_format(self) -> Format:
        return PLAIN if self.fields.get("tie_word_embeddings") else self.formats.of(HEAD)

    def size(self, *spellings: str, default: int | None = None) -> int:
        """The first that the config gives. Of a list, with an entry for each layer, the largest."""
        for key in filter(self.fields.get, spellings):
            sizes = given if isinstance(given := self.fields[key], list) else [given]
            if not all(type(size) is int and 0 <= size < 2**31 for size in sizes):
                raise RdkError(f"{key} in the config.json of {self.name} is no size: {given!r}")
            return int(max(sizes))
        if default is None:
            raise RdkError(f"the config.json of {self.name} gives no {spellings[0]}")
        return default


def _json(name: str, file: str) -> dict[str, Any] | None:
    try:
        path = Path(name, file) if Path(name).is_dir() else _download(name, file)
        content = json.loads(path.read_bytes()) if path and path.is_file() else None
    except (OSError, ValueError, RecursionError) as error:
        raise RdkError(f"cannot load the {file} of {name}: {first_line(error)}") from error
    if not isinstance(content, dict | None):
        raise RdkError(f"the {file} of {name} holds no JSON object")
    return content


def _download(name: str, file: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except errors.EntryNotFoundError as error:
        if file == "config.json" and isinstance(error, errors.LocalEntryNotFoundError):
            raise  # the hub cannot be reached
        return None


def _defaults(name: str, outer: dict[str, Any]) -> dict[str, Any]:
    """Some configs, such as Gemma 3's, leave out what their class in transformers knows."""
    from transformers import CONFIG_MAPPING, AutoConfig

    from rdk.models.source import loading

    if outer.get("model_type") not in CONFIG_MAPPING:
        return {}
    with loading("config", name):
        text = AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()
    return {**text.to_dict(), **{key: getattr(text, key, None) for key in _NEEDED}}
