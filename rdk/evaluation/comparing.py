"""`rdk compare`: run the target once, and score every head on its trace."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rdk.bundle import Bundle, open_bundle, statistics_of, vocabulary_of
from rdk.corpus.encoding import Encoder
from rdk.corpus.passage import chunks
from rdk.corpus.sources import Data, Reader, as_corpus
from rdk.decoding.generating import load_decoder
from rdk.decoding.tree import TreeShape
from rdk.errors import RdkWarning
from rdk.evaluation.advice import CycleModel, advise
from rdk.evaluation.prompts import Prompt, choose_documents, encode_prompts
from rdk.evaluation.results import Comparison, Missed, fill_figures
from rdk.evaluation.scoring import Scorer, Sums, score_trace
from rdk.evaluation.settings import Setting, choose_settings
from rdk.evaluation.timing import device_name, microseconds
from rdk.evaluation.trace import Tracer
from rdk.files import StrPath
from rdk.heads.base import Head
from rdk.heads.loading import make_head
from rdk.logits import Sampling
from rdk.maps.checks import load_probs
from rdk.maps.select import ranking, scores
from rdk.models.loading import Loading
from rdk.progress import Progress, Tally, silent
from rdk.workflows.assembly import rankings


@torch.no_grad()
def compare(
    bundle: StrPath,
    *,
    prompts: Data = (),
    limit: int | None = None,
    heads: Sequence[str | type[Head]] = (),
    maps: Sequence[StrPath] = (),
    sizes: Sequence[int | str] = (),
    by: Sequence[str] = (),
    probs: StrPath | None = None,
    decode: bool = False,
    tree: TreeShape | str | None = None,
    sampling: Sampling | None = None,
    max_new_tokens: int = 64,
    seed: int = 0,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> Comparison:
    """Compare `heads`, by default all, with the full one, on up to `limit` of the `prompts`.

    A head that takes a token map is tried on each file in `maps`, and on each of the bundle's
    rankings `by` cut at each of `sizes`. `decode` also measures true accept length.
    """
    opened, reader = open_bundle(bundle), Reader(as_corpus(prompts), by_line=True)
    documents = choose_documents(reader, limit)
    settings = choose_settings(opened, heads, maps, sizes, by)
    weaker = None if probs is None else load_probs(Path(probs), vocabulary_of(opened).size)
    options = Loading.choose(device, dtype, trust_remote_code)
    pair, decoder = load_decoder(opened, tree, sampling, options)
    for setting in {
        setting.kind: setting for setting in settings
    }.values():  # fail before long work
        make_head(setting.kind, decoder.drafter.output, opened, setting.hot, weaker)
    decoder.check_room(1, max_new_tokens, verifying=decode)
    room = decoder.room(verifying=decode) - max_new_tokens
    encoder = Encoder(pair.tokenizer, pair.vocabulary.size)
    asked = encode_prompts(documents, reader, encoder, room, statistics_of(opened).shingles)
    notes = []
    if seen := sum(prompt.seen for prompt in asked):
        notes.append(f"{seen} of the {len(asked)} prompts overlap the calibration text")
        warnings.warn(notes[-1], RdkWarning, stacklevel=2)

    tracer = Tracer(decoder, pair.digest(), max_new_tokens, seed)
    with Tally(progress, "Running the target", len(asked) * max_new_tokens) as tally:
        answers = torch.cat([trace.answer.cpu() for _, trace in tracer.traces(asked, tally.add)])
    with Tally(
        progress, "Decoding" if decode else "Scoring heads", len(asked) * len(settings)
    ) as tally:
        sums = _measure(settings, opened, weaker, tracer, asked, decode, pair.tokenizer, tally)

    rows, metric = (
        [setting.row for setting in settings],
        "agreement" if decoder.sampling.greedy else "overlap",
    )
    cycle = CycleModel.of(decoder, metric, rows[0].microseconds or 0)
    fill_figures(rows, sums, [prompt.category for prompt in asked], metric, cycle.speedup)
    described = {
        **opened.manifest["models"],
        "prompts": len(asked),
        "source": ", ".join(reader.names) or "built-in, model-written",
        "positions": len(answers),
        "max_new_tokens": max_new_tokens,
        "tree": str(decoder.shape),
        **asdict(decoder.sampling),
        "seed": seed,
        "device": device_name(options.device),
        "dtype": str(options.dtype).removeprefix("torch."),
    }
    comparison = Comparison(
        rows, metric, described, coverage=coverage_curves(opened, answers), warnings=notes
    )
    advise(comparison)
    return comparison


def _measure(
    settings: Sequence[Setting],
    bundle: Bundle,
    weaker: Tensor | None,
    tracer: Tracer,
    prompts: Sequence[Prompt],
    decode: bool,
    tokenizer: Any,
    tally: Tally,
) -> list[Sums]:
    """Fills in each setting's row, apart from its figures."""
    decoder, output = tracer.decoder, tracer.decoder.drafter.output
    sums, full_hits = [], None
    # Heads share the target's distribution, but each holds a copy of its map's rows.
    for group in chunks(
        settings, lambda s: 0 if s.hot is None else len(s.hot), 6 * output.vocab_size
    ):
        scorers = [
            Scorer.of(make_head(s.kind, output, bundle, s.hot, weaker), len(prompts)) for s in group
        ]
        for index, trace in tracer.traces(prompts):
            score_trace(scorers, index, trace, decoder)
            for scorer in scorers:
                if decode:
                    scorer.decode(
                        index,
                        prompts[index].ids,
                        trace,
                        decoder,
                        tracer.max_new_tokens,
                        tracer.seed,
                    )
                tally.add(1)
        full_hits = scorers[0].hits if full_hits is None else full_hits
        states = trace.drafter[torch.arange(decoder.shape.topk) % len(trace.drafter)]
        for setting, scorer in zip(group, scorers, strict=True):
            row, head = setting.row, scorer.head
            row.bytes = head.bytes_per_step
            row.microseconds = microseconds(partial(head.topk, states, len(states)), states.device)
            lost = (full_hits - scorer.hits).most_common(10)
            row.missed = [Missed(token, tokenizer.decode([token]), times) for token, times in lost]
            row.histogram = dict(sorted(scorer.histogram.items()))
            sums.append(scorer.sums)
    return sums


def coverage_curves(bundle: Bundle, tokens: Tensor) -> dict[str, dict[int, float]]:
    """For each of the bundle's rankings, the percentage of `tokens` within maps of rising size."""
    statistics, size = statistics_of(bundle), vocabulary_of(bundle).size
    sizes = sorted({max(round(size / 2 ** (step / 2)), 1) for step in range(15)})
    curves = {}
    for by in rankings(statistics):
        places = ranking(scores(statistics, by)).argsort()[tokens]
        curves[by] = {kept: 100 * float((places < kept).float().mean()) for kept in sizes}
    return curves
