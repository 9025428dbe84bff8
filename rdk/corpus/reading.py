"""Calibration on given text: the target reads it, window by window."""

import heapq
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import torch
from torch import Tensor

from rdk.corpus.documents import Document
from rdk.corpus.encoding import Encoder, Excerpt
from rdk.corpus.passage import Passage, batch_tokens, batches, is_held_out
from rdk.errors import RdkError, RdkWarning
from rdk.models.causal import CausalLM

WINDOW = 512

_Window = tuple[Tensor, Tensor, str]  # a passage's ids, tokens and category


def take_turns(streams: Sequence[Iterable[Excerpt]], limit: int | None) -> Iterator[Excerpt]:
    """Up to `limit` tokens, in equal shares from the streams for as long as each lasts."""
    if limit is None:
        yield from chain.from_iterable(streams)
        return

    def placed(stream: Iterable[Excerpt]) -> Iterator[tuple[int, Excerpt]]:
        before = 0
        for excerpt in stream:
            step = len(excerpt.tokens) if excerpt.prompt else WINDOW
            for start in range(0, len(excerpt.tokens), step):
                part = replace(excerpt, tokens=excerpt.tokens[start : start + step])
                yield before, part
                before += len(part.tokens)

    left = limit
    for _, excerpt in heapq.merge(*map(placed, streams), key=lambda pair: pair[0]):
        if left:
            yield replace(excerpt, tokens=excerpt.tokens[:left])
        if len(excerpt.tokens) > left:
            message = f"the data holds more than the {limit:,} tokens used; --tokens sets how many"
            warnings.warn(message, RdkWarning, stacklevel=2)
            return
        left -= len(excerpt.tokens)


def read_passages(
    target: CausalLM, encoder: Encoder, streams: Sequence[Iterable[Document]], tokens: int
) -> Iterator[list[Passage]]:
    width = min(WINDOW, target.context // 2)
    excerpts = take_turns([encoder.excerpts(stream) for stream in streams], tokens)
    windows = (w for excerpt in excerpts for w in _windows(excerpt, encoder, width))
    numbered = enumerate(_at_least_two(windows))
    for batch in batches(numbered, lambda item: len(item[1][0]), batch_tokens(target.device)):
        for _, (ids, counted, category) in batch:
            if (largest := max(ids.max(), counted.max())) >= target.config.vocab_size:
                raise RdkError(f"{category} has token id {largest}, which the model lacks")
        states = target.states([ids for _, (ids, _, _) in batch])
        yield [
            Passage(ids, hidden, counted, category, is_held_out(index))
            for (index, (ids, counted, category)), hidden in zip(batch, states, strict=True)
        ]


def _windows(excerpt: Excerpt, encoder: Encoder, width: int) -> Iterator[_Window]:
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
        yield torch.tensor(ids), torch.tensor(tokens), excerpt.category


def _at_least_two(windows: Iterator[_Window]) -> Iterator[_Window]:
    """Score a lone window in two parts, so that one can be held out."""
    first = list(islice(windows, 2))
    if len(first) == 2:
        return chain(first, windows)
    if not first or len(first[0][1]) < 8:
        raise RdkError("too little text: calibration needs at least 8 tokens, and wants thousands")
    ((ids, tokens, category),) = first
    tail = len(tokens) // 4
    return iter([(ids[:-tail], tokens[:-tail], category), (ids, tokens[-tail:], category)])
