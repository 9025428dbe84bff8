"""`rdk build` and `rdk count`: from models and text to a bundle."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rdk import bundle
from rdk.bundle import Bundle
from rdk.corpus.documents import Document
from rdk.corpus.encoding import Encoder
from rdk.corpus.passage import Passage, batches
from rdk.corpus.reading import read_passages, take_turns
from rdk.corpus.sources import open_sources
from rdk.corpus.writing import write_passages
from rdk.errors import RdkError
from rdk.files import StrPath, save_pt
from rdk.heads.base import Head
from rdk.heads.full import FullHead
from rdk.heads.pruned import PrunedHead
from rdk.heads.sketch.head import SketchHead
from rdk.heads.sketch.storage import save_sketch
from rdk.heads.sketch.tune import choose_sketch, top_tokens
from rdk.maps.probs import probabilities
from rdk.maps.select import map_size, ranking, scores, select, warn_if_filled
from rdk.models.loading import load_tokenizer
from rdk.models.pair import Pair, load_pair
from rdk.models.vocabulary import Vocabulary, read_vocabulary
from rdk.progress import Progress, Tally, silent
from rdk.stats.gather import Gathered, HeldOut, gather
from rdk.stats.statistics import Statistics

CPU_TOKENS = 20_000
GPU_TOKENS = 400_000


def build(
    model: StrPath,
    out: StrPath,
    *,
    draft: StrPath | None = None,
    data: StrPath | Sequence[StrPath] = (),
    tokens: int | None = None,
    size: int | str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: Progress = silent,
) -> Bundle:
    """Write a bundle to `out`: maps of `size` ids, probabilities and, given `draft`, the sketch.

    The target reads up to `tokens` tokens of `data`, or with no data writes about that many.
    """
    model, draft = _reference(model), None if draft is None else _reference(draft)
    sources = _sources(data, tokens)
    with bundle.new_bundle(Path(out)) as folder, torch.no_grad():
        streams = open_sources(sources)
        size = map_size(size, read_vocabulary(model, load_tokenizer(model)))
        pair = load_pair(model, draft, device, dtype)
        tokens = tokens or (CPU_TOKENS if pair.target.device.type == "cpu" else GPU_TOKENS)
        gathered = gather(pair.target, pair.drafter, _passages(pair, streams, tokens, progress))

        statistics, vocabulary = gathered.whole, pair.vocabulary
        _write_maps(folder, statistics, vocabulary, size, bundle.MAPS)
        save_pt(probabilities(statistics, vocabulary, "mean"), folder / bundle.PROBS)
        save_pt(statistics.target.variance.float(), folder / bundle.VARIANCE)
        measured = _fit_and_measure(folder, pair, gathered, size, progress)
        bundle.write_core(
            folder,
            vocabulary,
            statistics,
            models={"target": model, "draft": draft, "algorithm": pair.drafter and pair.drafter.algorithm},
            data={"sources": sources, "tokens": int(statistics.counts.sum())},
            settings={
                "tokens": tokens,
                "size": size,
                "device": str(pair.target.device),
                "dtype": str(pair.target.model.dtype).removeprefix("torch."),
            },
            **measured,
        )
    return bundle.open_bundle(out)


def count(
    model: StrPath,
    out: StrPath,
    *,
    data: StrPath | Sequence[StrPath],
    tokens: int | None = None,
    size: int | str | None = None,
    progress: Progress = silent,
) -> Bundle:
    """Write a bundle of token frequencies to `out`, from the model's tokenizer alone."""
    model, sources = _reference(model), _sources(data, tokens)
    if not sources:
        raise RdkError("counting needs at least one source of data")
    with bundle.new_bundle(Path(out)) as folder:
        streams = open_sources(sources)
        tokenizer = load_tokenizer(model)
        vocabulary, encoder = read_vocabulary(model, tokenizer), Encoder(tokenizer)
        size = map_size(size, vocabulary)
        counts = np.zeros(vocabulary.size, dtype=np.int64)
        with Tally(progress, "Counting", tokens) as tally:
            excerpts = take_turns([encoder.excerpts(stream) for stream in streams], tokens)
            for batch in batches(excerpts, lambda excerpt: len(excerpt.tokens), 1 << 20):
                ids = np.fromiter(chain.from_iterable(e.tokens for e in batch), dtype=np.int64)
                counts += np.bincount(ids, minlength=len(counts))[: len(counts)]
                tally.add(len(ids))
        if not counts.any():
            raise RdkError(f"{', '.join(sources)} holds no text")

        statistics = Statistics(torch.from_numpy(counts))
        warn_if_filled(statistics.counts, size)
        _write_maps(folder, statistics, vocabulary, size, ["freq", "blend"])
        bundle.write_core(
            folder,
            vocabulary,
            statistics,
            models={"target": model, "draft": None, "algorithm": None},
            data={"sources": sources, "tokens": int(counts.sum())},
            settings={"tokens": tokens, "size": size},
            sketch=None,
            results=None,
        )
    return bundle.open_bundle(out)


def _reference(model: StrPath) -> str:
    """A hub name, or a folder's path that still holds from another working directory."""
    return os.path.abspath(model) if os.path.isdir(model) else os.fspath(model)


def _sources(data: StrPath | Sequence[StrPath], tokens: int | None) -> list[str]:
    if tokens is not None and tokens < 1:
        raise RdkError(f"the number of tokens must be positive, not {tokens}")
    return [os.fspath(source) for source in (data if isinstance(data, list | tuple) else [data])]  # type: ignore[arg-type]


def _passages(
    pair: Pair, streams: Sequence[Iterable[Document]], tokens: int, progress: Progress
) -> Iterator[list[Passage]]:
    encoder = Encoder(pair.tokenizer)
    with Tally(progress, "Reading text" if streams else "Writing text", tokens) as tally:
        if not streams:
            stops = pair.vocabulary.stop_ids
            yield from write_passages(pair.target, encoder, stops, tokens, on_tokens=tally.add)
            return
        for batch in read_passages(pair.target, encoder, streams, tokens):
            yield batch
            tally.add(sum(len(passage.tokens) for passage in batch))


def _write_maps(
    folder: Path, statistics: Statistics, vocabulary: Vocabulary, size: int, rankings: Iterable[str]
) -> None:
    for by in rankings:
        save_pt(select(statistics, vocabulary, by, size), folder / bundle.MAPS[by])


def _fit_and_measure(
    folder: Path, pair: Pair, gathered: Gathered, size: int, progress: Progress
) -> dict[str, Any]:
    """Save the sketch, if there is a drafter. Returns the manifest's `sketch` and `results`."""
    fit, held_out = gathered.fit, gathered.held_out
    weight = pair.drafter.weight if pair.drafter else pair.target.head.weight
    heads: dict[str, Head] = {"full": FullHead(weight)}
    for by in bundle.MAPS:
        heads[by] = PrunedHead(weight, torch.tensor(select(fit, pair.vocabulary, by, size)))
    settings = None
    if pair.drafter:
        order = ranking(scores(fit, "blend"))
        choice = choose_sketch(weight, fit.drafter, order, held_out.hidden, progress)
        save_sketch(folder / bundle.SKETCH, weight, choice.sketch, choice.hot, choice.candidates)
        heads["sketch"] = head = SketchHead(weight, choice.sketch, choice.hot, choice.candidates)
        settings = {"rank": head.rank, "hot": len(head.hot), "candidates": head.candidates}
    return {"sketch": settings, "results": _measure(heads, held_out)}


def _measure(heads: dict[str, Head], held_out: HeldOut) -> dict[str, Any]:
    hits = {
        name: int((top_tokens(head, held_out.hidden) == held_out.best).sum())
        for name, head in heads.items()
    }
    return {
        "positions": len(held_out.best),
        "heads": {
            name: {
                "bytes": head.bytes_per_step,
                "agreement": 100 * hits[name] / len(held_out.best),
                "retention": 100 * hits[name] / hits["full"] if hits["full"] else None,
            }
            for name, head in heads.items()
        },
    }
