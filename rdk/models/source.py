"""From a hub name or a folder to transformers objects, with errors that name the cause."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig
from transformers.utils import cached_file

from rdk.arguments import check_model
from rdk.corpus.encoder import Encoder
from rdk.errors import RdkError, first_line
from rdk.files import StrPath, model_reference
from rdk.models.tokens import read_vocabulary
from rdk.store.manifest import Serving
from rdk.vocabulary import Vocabulary

USE_AN_ENGINE = (
    "build with `--engine vllm` or `--engine sglang`, whichever serves it, and measure with "
    "`rdk bench`; or serve it with the `auto` head"
)
_FAILURES = (
    OSError,
    ValueError,
    KeyError,
    ImportError,
    SafetensorError,
    pickle.PickleError,
    StrictDataclassError,
)


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Report a failure to load `what` from the model `name` as an `RdkError`."""
    check_model(name)
    try:
        yield
    except RdkError:
        raise
    except _FAILURES as error:
        if "trust_remote_code" in str(error):
            raise RdkError(
                f"{name} needs to run code of its own: --trust-remote-code allows it"
            ) from error
        raise RdkError(f"cannot load the {what} of {name}: {first_line(error)}") from error


def optional_file(model: str, name: str) -> Path | None:
    path = cached_file(
        model,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(path) if path else None


class ModelSource:
    """A hub name or a folder. Each part is loaded once, when it is first wanted."""

    def __init__(self, name: StrPath, trust_remote_code: bool = False) -> None:
        self.name, self.trusted = model_reference(name), trust_remote_code

    @cached_property
    def config(self) -> Any:
        """Of a model type that only an engine knows, a few fields of config.json."""
        with loading("config", self.name):
            fields = PreTrainedConfig.get_config_dict(self.name)[0]
            if not fields or fields.get("model_type") in CONFIG_MAPPING or "auto_map" in fields:
                return AutoConfig.from_pretrained(self.name, trust_remote_code=self.trusted)
            text = fields
            for nested in ("thinker_config", "text_config", "llm_config", "language_config"):
                text = text | (text.get(nested) or {})
            if "vocab_size" not in text:
                raise RdkError(f"the config.json of {self.name} gives no vocab_size")
            kept = ("vocab_size", "eos_token_id", "max_position_embeddings", "dtype", "torch_dtype")
            return PreTrainedConfig(**{key: text[key] for key in kept if key in text})

    @property
    def runnable_config(self) -> Any:
        if type(self.config) is PreTrainedConfig:
            raise RdkError(f"transformers has no class for {self.name}: {USE_AN_ENGINE}")
        return self.config

    @cached_property
    def tokenizer(self) -> Any:
        with loading("tokenizer", self.name):
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=self.trusted)
        # Given a folder with no tokenizer files, transformers makes up an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise RdkError(f"{self.name} has no tokenizer files")
        return tokenizer

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary(self.tokenizer)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.tokenizer, self.vocabulary.size, self.vocabulary.stop_ids)

    def vocabulary_at_best(self) -> tuple[Vocabulary, list[str]]:
        """If the tokenizer does not load, what the configs alone tell, and a warning."""
        try:
            return self.vocabulary, []
        except RdkError as error:
            return self._vocabulary(None), [f"only the model's config could be used: {error}"]

    @property
    def context(self) -> int:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or 2**20

    @property
    def serving(self) -> Serving:
        """Engines run a float32 checkpoint in float16, apart from Gemma, which overflows there."""
        dtype = self.config.get_text_config().dtype or self.config.dtype
        wide = dtype == torch.bfloat16 or (
            dtype != torch.float16 and "gemma" in self.config.model_type
        )
        return Serving(None, "bfloat16" if wide else "float16", self.trusted)

    def _vocabulary(self, tokenizer: Any) -> Vocabulary:
        with loading("generation config", self.name):
            path = optional_file(self.name, "generation_config.json")
            generation_config = json.loads(path.read_bytes()) if path else {}
        return read_vocabulary(tokenizer, self.config, generation_config)
