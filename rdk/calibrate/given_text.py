"""Calibration on given text: cutting it into windows for the target to read."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import torch

from rdk.batching import batches, chunks
from rdk.calibrate.gather import gather
from rdk.calibrate.passage import Window, content_of, is_held_out
from rdk.calibrate.resumable import ResumablePass
from rdk.corpus.encoder import Encoder, Excerpt
from rdk.corpus.sources import Reader
from rdk.corpus.turns import WINDOW, take_turns
from rdk.drafters.pair import Pair
from rdk.errors import RdkError
from rdk.models.answers import batch_tokens
from rdk.models.causal import CausalLM
from rdk.progress import Tally
from rdk.stats.calibration import Calibration


def pass_over_given_text(
    pair: Pair, reader: Reader, tokens: int, tally: Tally
) -> ResumablePass[list[Window], Calibration]:
    def add(so_far: Calibration, number: int, windows: list[Window]) -> Calibration:
        passages = list(zip(windows, pair.target.states([w.ids for w in windows]), strict=True))
        so_far = gather(so_far, pair, passages, torch.Generator().manual_seed(number))
        tally.add(size(windows))
        return so_far

    def size(windows: list[Window]) -> int:
        return sum(len(window.tokens) for window in windows)

    units = partial(_window_batches, pair.target, reader, tokens)
    empty = Calibration.empty(pair.target.source.vocabulary.size)
    return ResumablePass(pair.digest(), units, content_of, add, size, empty, tally)


def _window_batches(target: CausalLM, reader: Reader, tokens: int) -> Iterator[list[Window]]:
    width, encoder = min(WINDOW, target.context // 2), target.source.encoder
    excerpts = take_turns(reader, encoder, tokens)
    windows = _at_least_two(w for excerpt in excerpts for w in _windows(excerpt, encoder, width))
    numbered = (replace(window, held_out=is_held_out(i)) for i, window in enumerate(windows))
    budget = batch_tokens(target.device)
    for nearby in chunks(numbered, _length, 8 * budget):
        yield from batches(sorted(nearby, key=_length), _length, budget)  # so as to pad little


def _length(window: Window) -> int:
    return len(window.ids)


def _windows(excerpt: Excerpt, encoder: Encoder, width: int) -> Iterator[Window]:
    prompt = excerpt.prompt
    before = encoder.encode([prompt])[0] if isinstance(prompt, str) else list(prompt)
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
