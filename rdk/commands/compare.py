"""`rdk compare`: run the target once, and score every head on its trace."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from rdk.corpus.sources import Data, Reader, as_corpus
from rdk.decode.decoder import Decoder
from rdk.drafters.kinds import TreeShape
from rdk.errors import RdkWarning
from rdk.evaluate.advice import CycleModel, advise
from rdk.evaluate.prompts import choose_documents, encode_prompts
from rdk.evaluate.results import Comparison, fill_figures
from rdk.evaluate.settings import Setting, choose_settings
from rdk.evaluate.sweep import coverage_curves, sweep
from rdk.evaluate.timer import device_name
from rdk.evaluate.trace import Tracer
from rdk.files import StrPath
from rdk.heads.head import Head
from rdk.maps.checks import load_probs
from rdk.models.placement import LoadOptions
from rdk.progress import Progress, Tally, silent
from rdk.sampling import Sampling
from rdk.store.bundle import open_bundle
from rdk.store.materials import Shelf, make_head
from rdk.store.recommendation import hash_of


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
    shelf, reader = Shelf(open_bundle(bundle)), Reader(as_corpus(prompts), by_line=True)
    about, options = shelf.bundle.about, LoadOptions.choose(device, dtype)
    documents = choose_documents(reader, limit)
    settings = choose_settings(shelf, heads, maps, sizes, by)
    weaker = None if probs is None else load_probs(Path(probs), about.vocabulary.size)
    calibration_text = shelf.statistics.shingles
    decoder = Decoder.load(shelf.bundle, tree, sampling, options, trust_remote_code)

    def make(setting: Setting) -> Head:
        output, sampled = decoder.drafter.output, not decoder.sampling.greedy
        return make_head(setting.kind, output, shelf, setting.hot, weaker, sampled=sampled)

    for one_of_a_kind in {setting.kind: setting for setting in settings}.values():
        make(one_of_a_kind)  # fail before long work
    decoder.check_room(1, max_new_tokens, verifying=decode)
    room = decoder.room(verifying=decode) - max_new_tokens
    asked = encode_prompts(documents, reader, decoder.target.source.encoder, room, calibration_text)
    notes = []
    if seen := sum(prompt.seen for prompt in asked):
        notes.append(f"{seen} of the {len(asked)} prompts overlap the calibration text")
        warnings.warn(notes[-1], RdkWarning, stacklevel=2)

    tracer = Tracer(decoder, max_new_tokens, seed)
    with Tally(progress, "Running the target", len(asked) * max_new_tokens) as tally:
        answers = torch.cat([trace.answer.cpu() for _, trace in tracer.traces(asked, tally.add)])
    stage = "Decoding" if decode else "Scoring heads"
    with Tally(progress, stage, len(asked) * len(settings)) as tally:
        sums = sweep(settings, make, tracer, asked, decode, tally)

    rows = [setting.row for setting in settings]
    metric = "agreement" if decoder.sampling.greedy else "overlap"
    cycle = CycleModel.of(decoder, metric, rows[0].microseconds or 0)
    fill_figures(rows, sums, [prompt.category for prompt in asked], metric, cycle.speedup)
    described = {
        **shelf.bundle.manifest["models"],
        "prompts": len(asked),
        "source": ", ".join(reader.names) or "built-in, model-written",
        "positions": len(answers),
        "max_new_tokens": max_new_tokens,
        "tree": str(decoder.shape),
        **asdict(decoder.sampling),
        "seed": seed,
        "device": device_name(options.device),
        "dtype": options.dtype_name,
    }
    coverage = coverage_curves(shelf.statistics, answers)
    advise(comparison := Comparison(rows, metric, described, coverage=coverage, warnings=notes))
    comparison.bundle_hash = hash_of(shelf.bundle)
    return comparison
