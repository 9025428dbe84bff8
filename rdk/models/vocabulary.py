"""What a token map must know about a model's vocabulary. Needs no weights."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel
from transformers.utils import cached_file

from rdk.models.loading import load_config, loading


@dataclass(frozen=True)
class Vocabulary:
    size: int  # the model's V: the length of every per-token file
    tokens: int  # the ids from here to `size` are padding
    stop_ids: list[int]
    byte_ids: list[int]
    fingerprint: str

    def kept_ids(self, keep_bytes: bool = True) -> set[int]:
        return {*self.stop_ids, *(self.byte_ids if keep_bytes else ())}


def tokenizer_fingerprint(ids: Mapping[str, int]) -> str:
    """Equal for tokenizers that give every token the same id, whatever their files or names."""
    return hashlib.sha256(json.dumps(sorted(ids.items())).encode()).hexdigest()


def read_vocabulary(name: str, tokenizer: Any, trust_remote_code: bool = False) -> Vocabulary:
    """With no tokenizer, what the configs alone tell: no byte tokens, and no fingerprint."""
    ids: dict[str, int] = tokenizer.get_vocab() if tokenizer else {}
    config = load_config(name, trust_remote_code)
    text_config = config.get_text_config()
    size: int = text_config.vocab_size
    tokens = min(size, max(ids.values(), default=size) + 1)
    stops: set[int] = set()
    for stop in (
        getattr(tokenizer, "eos_token_id", None),
        getattr(config, "eos_token_id", None),
        getattr(text_config, "eos_token_id", None),
        _generation_config(name).get("eos_token_id"),
    ):
        stops.update([stop] if isinstance(stop, int) else stop or [])
    return Vocabulary(
        size=size,
        tokens=tokens,
        stop_ids=sorted(i for i in stops if 0 <= i < tokens),
        byte_ids=sorted(i for i in _byte_ids(ids, tokenizer) if i < tokens),
        fingerprint=tokenizer_fingerprint(ids) if ids else "",
    )


def _generation_config(name: str) -> dict[str, Any]:
    with loading("generation config", name):
        path = cached_file(
            name,
            "generation_config.json",
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        if path is None:
            return {}
        with open(path, "rb") as file:
            return dict(json.load(file))


def _byte_ids(ids: Mapping[str, int], tokenizer: Any) -> list[int]:
    """Byte-level BPE spells each byte as one character, SentencePiece as <0xNN>."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    byte_level = backend is not None and "ByteLevel" in f"{backend.pre_tokenizer}{backend.decoder}"
    single = set(ByteLevel.alphabet() if byte_level else map(chr, range(128)))
    return [i for token, i in ids.items() if token in single or re.fullmatch("<0x..>", token)]
