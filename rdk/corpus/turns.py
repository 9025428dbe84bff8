"""Taking a bounded number of tokens from several sources."""

import heapq
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace

from rdk.corpus.encoder import Encoder, Excerpt
from rdk.corpus.sources import Reader
from rdk.errors import RdkWarning

WINDOW = 512  # tokens of running text at a time


def take_turns(reader: Reader, encoder: Encoder, limit: int) -> Iterator[Excerpt]:
    """Up to `limit` tokens, in equal shares from the sources for as long as each lasts."""

    def placed(excerpts: Iterable[Excerpt]) -> Iterator[tuple[int, Excerpt]]:
        before = 0
        for excerpt in excerpts:
            step = len(excerpt.tokens) if excerpt.prompt else WINDOW
            for start in range(0, len(excerpt.tokens), step):
                part = replace(excerpt, tokens=excerpt.tokens[start : start + step])
                yield before, part
                before += len(part.tokens)

    streams = [encoder.excerpts(encoder.spans(s, reader), s.weight) for s in reader.streams()]
    left = limit
    for _, excerpt in heapq.merge(*map(placed, streams), key=lambda pair: pair[0]):
        if left:
            yield replace(excerpt, tokens=excerpt.tokens[:left])
        if len(excerpt.tokens) > left:
            message = f"the data holds more than the {limit:,} tokens used; --tokens sets how many"
            warnings.warn(message, RdkWarning, stacklevel=2)
            return
        left -= len(excerpt.tokens)
