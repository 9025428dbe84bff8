"""Calibration on given text: cutting it into windows for the target to read."""

import heapq
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

import torch

from rdk.corpus.encoding import Encoder, Excerpt
from rdk.corpus.passage import Window, batch_tokens, batches, chunks, is_held_out
from rdk.corpus.sources import Reader
from rdk.errors import RdkError, RdkWarning
from rdk.models.causal import CausalLM

WINDOW = 512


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


def window_batches(
    target: CausalLM, encoder: Encoder, reader: Reader, tokens: int
) -> Iterator[list[Window]]:
    width = min(WINDOW, target.context // 2)
    excerpts = take_turns(reader, encoder, tokens)
    windows = _at_least_two(w for excerpt in excerpts for w in _windows(excerpt, encoder, width))
    numbered = (replace(window, held_out=is_held_out(i)) for i, window in enumerate(windows))
    budget = batch_tokens(target.device)
    for nearby in chunks(numbered, _length, 8 * budget):
        yield from batches(sorted(nearby, key=_length), _length, budget)  # so as to pad little


def _length(window: Window) -> int:
    return len(window.ids)


def _windows(excerpt: Excerpt, encoder: Encoder, width: int) -> Iterator[Window]:
    before = encoder.encode([excerpt.prompt])[0] if excerpt.prompt else []
    for start in range(0, len(excerpt.tokens), width):
        tokens = excerpt.tokens[start : start + width]
        if before:  # an answer is scored where it is predicted, from the end of its prompt on
            ids = before[-width:] + tokens[:-1]
            before = before[-width:] + tokens
        else:
            ids = tokens
        if ids[: len(encoder.opening)] != encoder.opening:
            ids = encoder.opening + ids
        if (largest := max(max(ids), tokens[-1])) >= encoder.vocab_size:
            raise RdkError(f"the tokenizer gives id {largest} for the data, which the model lacks")
        yield Window(torch.tensor(ids), torch.tensor(tokens), False, excerpt.weight)


def _at_least_two(windows: Iterator[Window]) -> Iterator[Window]:
    """Score a lone window in two parts, so that one can be held out."""
    first = list(islice(windows, 2))
    if len(first) == 2:
        return chain(first, windows)
    if not first or len(first[0].tokens) < 8:
        raise RdkError("too little text: calibration needs at least 8 tokens, and wants thousands")
    (whole,) = first
    tail = len(whole.tokens) // 4
    head = replace(whole, ids=whole.ids[:-tail], tokens=whole.tokens[:-tail])
    return iter([head, replace(whole, tokens=whole.tokens[-tail:])])
