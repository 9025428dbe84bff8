"""`rdk count`: token frequencies, from the tokenizer alone."""

import marshal
from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor

from rdk import bundle
from rdk.bundle import Bundle
from rdk.corpus.counting import TokenCounter
from rdk.corpus.encoding import Encoder, Span
from rdk.corpus.passage import chunks
from rdk.corpus.reading import take_turns
from rdk.corpus.sources import STDIN, Corpus, Data, Reader, as_corpus
from rdk.errors import RdkError
from rdk.files import StrPath, model_reference
from rdk.manifest import Models, Serving, Settings, Text
from rdk.maps.select import map_size, warn_if_filled
from rdk.models.loading import load_tokenizer, own_dtype
from rdk.models.vocabulary import read_vocabulary
from rdk.progress import Progress, Tally, silent
from rdk.stats.shingles import shingles
from rdk.stats.statistics import Statistics, weighted
from rdk.workflows.assembly import write_maps
from rdk.workflows.ranks import Ranks
from rdk.workflows.resumable import Pass
from rdk.workflows.workspace import workspace

UNIT_CHARACTERS = 1 << 23  # the more, the more often a word repeats within a unit
_SHINGLED = 1 << 18  # characters at the corpus's start that `rdk compare` can recognise

_Unit = tuple[list[Span], float]  # with their source's weight


def count(
    model: StrPath,
    out: StrPath,
    *,
    data: Data,
    tokens: int | None = None,
    size: int | str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> Bundle:
    """Write a bundle of token frequencies to `out`. Downloads no weights."""
    model, corpus = model_reference(model), as_corpus(data)
    check_tokens(tokens)
    if not corpus.sources:
        raise RdkError("counting needs at least one source of data")
    with workspace(out, Ranks.join(), bundle.COUNTED) as work:
        reader = open_reader(corpus, work.ranks)
        tokenizer = load_tokenizer(model, trust_remote_code)
        vocabulary = read_vocabulary(model, tokenizer, trust_remote_code)
        size = map_size(size, vocabulary)
        with Tally(progress, "Counting", tokens) as tally:
            statistics = _counting(reader, Encoder(tokenizer, vocabulary.size), tokens, tally).run(
                work
            )
        if work.ranks.rank == 0:
            reader.faults.warn()
            if not statistics.counts.any():
                raise RdkError(f"{', '.join(reader.names)} holds no text")
            warn_if_filled(statistics.counts, size)
            write_maps(work.staging, statistics, vocabulary, size)
            bundle.write_core(
                work.staging,
                vocabulary,
                statistics,
                models=Models(model),
                serving=Serving(None, own_dtype(model, trust_remote_code), trust_remote_code),
                data=data_section(reader, statistics.counts),
                settings=Settings(size, tokens),
            )
    return bundle.open_bundle(out)


def _counting(
    reader: Reader, encoder: Encoder, tokens: int | None, tally: Tally
) -> Pass[_Unit, Statistics]:
    counter = TokenCounter(encoder)
    # Tokenising takes some hundred bytes of memory a character, and by word there is less of it.
    characters = UNIT_CHARACTERS if counter.by_word else UNIT_CHARACTERS // 8

    def units() -> Iterator[_Unit]:
        tally.reset()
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
        return marshal.dumps(
            ([(span.text, span.opens, span.closes) for span in unit[0]], unit[1]), 2
        )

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
    return Pass(key, units, content, add, lambda unit: None, Statistics.empty(encoder.vocab_size))


def _size(span: Span) -> int:
    return len(span.text) + len(span.prompt) // 4 + 64


def check_tokens(tokens: int | None, *, written: bool = False) -> None:
    """`written` tokens are generated by the target, and the others are read."""
    if tokens is not None and tokens < 1:
        raise RdkError(f"the number of tokens must be positive, not {tokens}")
    if tokens is not None and tokens > (most := 10**8 if written else 10**12):
        verb = "writes" if written else "reads"
        raise RdkError(f"that is too many tokens: a run {verb} at most {most:,}")


def open_reader(corpus: Corpus, ranks: Ranks) -> Reader:
    if ranks.size > 1 and STDIN in corpus.sources:
        raise RdkError("ranks cannot share standard input: save it to a file")
    return Reader(corpus)


def data_section(reader: Reader, counts: Tensor) -> Text:
    weights = list(reader.corpus.weights)
    return Text(reader.names, weights, round(float(counts.sum())), reader.faults.count)
