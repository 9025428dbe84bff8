"""Counting tokens without tokenising the same word again and again.

Most tokenizers never merge across a lone space between two words. For those, text is cut at such
spaces, and before line breaks where that is safe too. Each distinct word is tokenised once, and
counted as often as it occurs.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from rdk.batching import chunks
from rdk.corpus.encoder import Encoder, Span
from rdk.errors import RdkError

# ASCII, and the Latin, Greek and Cyrillic letters: no normaliser drops these or makes them spaces.
_FIRM = "[!-~\u00c0-\u02af\u0388-\u03ff\u0400-\u0482\u048a-\u052f]"
# The finest first. Some tokenizers merge a line break into the punctuation before it.
_CUTS = [re.compile(f"(?<={_FIRM})(?={gap})") for gap in (f"\n| {_FIRM}", f" {_FIRM}")]
_PROBE = (
    "It's 1 2 34,5 of the  \"word\" : - ( a ) . . _ b\n c\td é я Ω 's # ! x\n\n y   z 中 文 e "
    "f(1):\n    2\n3.\n\n\tg\n中 h\n"
)
_JOINED = 64  # words tokenised as one string
_SLICE = 1 << 20  # characters cut into words at a time


class TokenCounter:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._cut = next(filter(self._never_merges_across, _CUTS), None)
        self.by_word = self._cut is not None
        # Each thread caches 10,000 words. Where a word is a whole phrase, that takes 50 MB.
        with suppress(AttributeError):
            encoder.tokenizer.backend_tokenizer.model._resize_cache(500)

    def count(self, spans: Sequence[Span]) -> NDArray[np.int64]:
        """[V]: just what encoding each span on its own would give."""
        encoder = self._encoder
        texts = [span.text for span in spans if isinstance(span.text, str)]
        counts = (
            self._count_words(texts, self._cut)
            if self._cut
            else self._count(Counter(texts).items())
        )
        counts += self.tally(span.text for span in spans if not isinstance(span.text, str))
        counts += self.tally([encoder.opening]) * sum(span.opens for span in spans)
        counts += self.tally([encoder.closing]) * sum(span.closes for span in spans)
        return counts

    def tally(self, sequences: Iterable[Sequence[int]], times: object = None) -> NDArray[np.int64]:
        """[V]: how often each id occurs, with `times` a weight for each occurrence."""
        size = self._encoder.vocab_size
        ids = np.fromiter(chain.from_iterable(sequences), dtype=np.int64)
        if len(ids) and ids.max() >= size:
            raise RdkError(
                f"the tokenizer gives id {ids.max()} for the data, which the model lacks"
            )
        return np.bincount(ids, times, size).astype(np.int64)  # type: ignore[arg-type]

    def _count_words(self, texts: Iterable[str], cut: re.Pattern[str]) -> NDArray[np.int64]:
        words: Counter[str] = Counter()
        ends: Counter[str] = Counter()  # these may begin or end with anything, so cannot be joined
        for text in texts:
            pieces = _words(text, cut)
            rest = next(pieces)
            ends[rest.pop(0)] += 1
            for following in pieces:
                words.update(rest)
                rest = following
            if rest:
                ends[rest.pop()] += 1
                words.update(rest)
        by_times = defaultdict(list)
        for word, times in words.items():
            by_times[times].append(word)
        joined = [
            ("".join(group[start : start + _JOINED]), times)
            for times, group in by_times.items()
            for start in range(0, len(group), _JOINED)
        ]
        return self._count([*ends.items(), *joined])

    def _count(self, texts: Collection[tuple[str, int]]) -> NDArray[np.int64]:
        """Each text as many times as it says."""
        counts, times = self.tally([]), [n for _, n in texts]
        stretches = self._encoder.stretches(text for text, _ in texts)
        for batch in chunks(stretches, lambda pair: len(pair[1]) + 1, _SLICE // 4):
            weights = np.repeat([times[i] for i, _ in batch], [len(ids) for _, ids in batch])
            counts += self.tally((ids for _, ids in batch), weights)
        return counts

    def _never_merges_across(self, cut: re.Pattern[str]) -> bool:
        tokenizer = self._encoder.tokenizer
        splitter = getattr(getattr(tokenizer, "backend_tokenizer", None), "pre_tokenizer", None)
        added = tokenizer.added_tokens_decoder.values()
        if splitter is None or any(t.rstrip or cut.search(f"a{t.content}a") for t in added):
            return False
        words = [_PROBE[start:end] for _, (start, end) in splitter.pre_tokenize_str(_PROBE)]
        if any(cut.search(word) for word in words):
            return False
        probe = " ".join([_PROBE, *(f"a {token.content} b" for token in list(added)[:8])])
        return bool(
            (self._count_words([probe], cut) == self.tally(self._encoder.encode([probe]))).all()
        )


def _words(text: str, cut: re.Pattern[str]) -> Iterator[list[str]]:
    """A slice at a time, as the words of a long text take ten times its memory."""
    start = 0
    while len(text) - start > _SLICE and (found := cut.search(text, start + _SLICE)):
        yield cut.split(text[start : found.start()])
        start = found.start()
    yield cut.split(text[start:])
