"""How much of a text a map covers, in all and for each script."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from fontTools.unicodedata import script, script_name
from tokenizers.decoders import DecodeStream

from rdk.corpus.encoder import Encoder, Excerpt

OTHER = "no letters"


@dataclass(frozen=True)
class Coverage:
    tokens: int
    percent: float


def coverage(ids: set[int], excerpts: Iterable[Excerpt], encoder: Encoder) -> dict[str, Coverage]:
    """Under "all", and then by script, the most frequent first."""
    seen: Counter[str] = Counter()
    kept: Counter[str] = Counter()
    backend = getattr(tokenizer := encoder.tokenizer, "backend_tokenizer", None)
    for excerpt in excerpts:
        stream, held = DecodeStream(), []
        for position, token in enumerate(excerpt.tokens, 1):
            held.append(token)
            # None while the tokens spell only part of a character.
            text = stream.step(backend, token) if backend else tokenizer.decode(held)
            if text or position == len(excerpt.tokens):
                seen[name := script_of(text or "")] += len(held)
                kept[name] += sum(token in ids for token in held)
                held = []
    rows = [("all", seen.total(), kept.total()), *((s, n, kept[s]) for s, n in seen.most_common())]
    return {name: Coverage(total, 100 * inside / total) for name, total, inside in rows if total}


@cache
def script_of(text: str) -> str:
    for letter in (c for c in text if unicodedata.category(c)[0] in "LM"):
        # A sign that scripts share, such as an Arabic vowel, says in its name where it belongs.
        shared = script(letter) in ("Zyyy", "Zinh")
        name = unicodedata.name(letter, "Unknown") if shared else script_name(script(letter))
        return re.split("[ -]", name.removeprefix("HALFWIDTH "))[0].title()
    return OTHER
