"""How much of a text a map covers, in all and for each script."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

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
    decode = cache(encoder.tokenizer.decode)
    for excerpt in excerpts:
        # A token may be part of a character, so tokens are held until they spell whole ones.
        held: tuple[int, ...] = ()
        for position, token in enumerate(excerpt.tokens, 1):
            held += (token,)
            text = decode(held)
            if text.endswith("\ufffd") and len(held) < 8 and position < len(excerpt.tokens):
                continue
            seen[_script(text)] += len(held)
            kept[_script(text)] += sum(token in ids for token in held)
            held = ()
    rows = [("all", seen.total(), kept.total()), *((s, n, kept[s]) for s, n in seen.most_common())]
    return {name: Coverage(total, 100 * inside / total) for name, total, inside in rows if total}


def _script(text: str) -> str:
    for character in text:
        if unicodedata.category(character)[0] in "LM":
            words = unicodedata.name(character, "unknown").replace("-", " ").title().split()
            script = next(word for word in words if word not in ("Fullwidth", "Halfwidth"))
            return "Han" if script == "Cjk" else script
    return OTHER
