"""Reading a model's vocabulary from its tokenizer and configs."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel

from rdk.corpus.emitted import sample_of_markup
from rdk.corpus.template import ChatTemplate
from rdk.vocabulary import Vocabulary

_PLACEHOLDER = re.compile(r"unused|reserved|place.?holder|dummy|extra_id|special_\d", re.IGNORECASE)
_MARKUP = re.compile(
    r"think|thought|tool.?call|channel|constrain|python_(tag|start|end)", re.IGNORECASE
)
_MOST_WORDS = 256  # more ordinary added tokens than this are a vocabulary, and compete as any do


def tokenizer_fingerprint(ids: Mapping[str, int]) -> str:
    """Equal for tokenizers that give every token the same id, whatever their files or names."""
    return hashlib.sha256(json.dumps(sorted(ids.items())).encode()).hexdigest()


def read_vocabulary(
    tokenizer: Any, config: Any, generation_config: Mapping[str, Any]
) -> Vocabulary:
    """With no tokenizer, what the configs alone tell: no byte tokens, and no fingerprint."""
    ids: dict[str, int] = tokenizer.get_vocab() if tokenizer else {}
    text_config = config.get_text_config()
    size: int = text_config.vocab_size
    tokens = min(size, max(ids.values(), default=size) + 1)
    stops: set[int] = set()
    for stop in (
        getattr(tokenizer, "eos_token_id", None),
        getattr(config, "eos_token_id", None),
        getattr(text_config, "eos_token_id", None),
        generation_config.get("eos_token_id"),
    ):
        stops.update([stop] if isinstance(stop, int) else stop or [])
    return Vocabulary(
        size=size,
        tokens=tokens,
        stop_ids=sorted(i for i in stops if 0 <= i < tokens),
        byte_ids=sorted(i for i in _byte_ids(ids, tokenizer) if i < tokens),
        fingerprint=tokenizer_fingerprint(ids) if ids else "",
        added_ids=sorted(i for i in _added_ids(tokenizer, stops) - stops if i < tokens),
    )


def _added_ids(tokenizer: Any, stops: set[int]) -> set[int]:
    """Those that a model writes. Text seldom has them, so counting alone would drop them."""
    if tokenizer is None:
        return set()
    added = {
        i: token
        for i, token in tokenizer.added_tokens_decoder.items()
        if not _PLACEHOLDER.search(token.content)
    }
    known = [i for i in stops if 0 <= i < len(tokenizer)]
    written = (
        sample_of_markup(ChatTemplate(tokenizer, {}, known)) if tokenizer.chat_template else ""
    )
    markup = {i for i, t in added.items() if t.content in written or _MARKUP.search(t.content)}
    words = {i for i, token in added.items() if not token.special}
    return markup | (words if len(words) <= _MOST_WORDS else set())


def _byte_ids(ids: Mapping[str, int], tokenizer: Any) -> list[int]:
    """Byte-level BPE spells each byte as one character, SentencePiece as <0xNN>."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    byte_level = backend is not None and "ByteLevel" in f"{backend.pre_tokenizer}{backend.decoder}"
    single = set(ByteLevel.alphabet() if byte_level else map(chr, range(128)))
    return [i for token, i in ids.items() if token in single or re.fullmatch("<0x..>", token)]
