"""Counting tokens with the tokenizer alone."""

import hashlib
import marshal
from collections.abc import Iterator
from itertools import groupby

import torch

from rdk.batching import chunks
from rdk.calibrate.resumable import ResumablePass
from rdk.corpus.counter import TokenCounter
from rdk.corpus.encoder import Encoder, Span, Text
from rdk.corpus.sources import Reader
from rdk.corpus.turns import take_turns
from rdk.progress import Tally
from rdk.stats.shingles import shingles
from rdk.stats.statistics import Statistics, weighted

UNIT_CHARACTERS = 1 << 23  # the more, the more often a word repeats within a unit
_SHINGLED = 1 << 18  # characters at the corpus's start that `rdk compare` can recognise

_Unit = tuple[list[Span], float]  # with their source's weight


def pass_that_counts(
    reader: Reader, encoder: Encoder, tokens: int | None, tally: Tally
) -> ResumablePass[_Unit, Statistics]:
    counter = TokenCounter(encoder)
    # Only by word does a larger unit save work.
    characters = UNIT_CHARACTERS if counter.by_word else UNIT_CHARACTERS // 8

    def units() -> Iterator[_Unit]:
        if tokens is None:
            for stream in reader.streams():
                for spans in chunks(encoder.spans(stream, reader), _size, characters):
                    yield spans, stream.weight
            return
        for excerpts in chunks(
            take_turns(reader, encoder, tokens), lambda e: len(e.tokens), characters // 8
        ):
            for weight, group in groupby(
                sorted(excerpts, key=lambda e: e.weight), lambda e: e.weight
            ):
                yield [Span(tuple(excerpt.tokens)) for excerpt in group], weight

    def content(unit: _Unit) -> bytes:
        spans = [(_digested(span.text), span.opens, span.closes) for span in unit[0]]
        return marshal.dumps((spans, unit[1]), 2)

    def add(so_far: Statistics, number: int, unit: _Unit) -> Statistics:
        spans, weight = unit
        counts = torch.from_numpy(counter.count(spans))
        tally.add(int(counts.sum()))
        if number:
            return so_far + Statistics(weighted(counts, weight))
        first = [Span(span.text[:_SHINGLED]) for span in next(chunks(spans, _size, _SHINGLED))]
        ids = [token for excerpt in encoder.excerpts(first, 1) for token in excerpt.tokens]
        return so_far + Statistics(weighted(counts, weight), shingles=shingles(torch.tensor(ids)))

    backend = getattr(encoder.tokenizer, "backend_tokenizer", None)
    key = (
        encoder.vocab_size,
        backend.to_str() if backend else sorted(encoder.tokenizer.get_vocab().items()),
    )
    return ResumablePass(
        key, units, content, add, lambda unit: 0, Statistics.empty(encoder.vocab_size), tally
    )


def _digested(text: Text) -> object:
    """A long text a slice at a time, so as not to hold two more copies of it."""
    if len(text) <= _SHINGLED:
        return text
    slices = (text[start : start + _SHINGLED] for start in range(0, len(text), _SHINGLED))
    return [hashlib.sha256(marshal.dumps(piece, 2)).digest() for piece in slices]


def _size(span: Span) -> int:
    return len(span.text) + len(span.prompt) // 4 + 64
