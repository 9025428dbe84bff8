"""`rdk compare`: run the target once, and score every head on its trace."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from rdk.arguments import within
from rdk.commands.call import spelt_call
from rdk.corpus.sources import Data, Reader, as_corpus
from rdk.decode.decoder import Decoder
from rdk.decode.moved import with_models
from rdk.drafters.kinds import TreeShape
from rdk.errors import RdkWarning
from rdk.evaluate.advice import recommend, too_few
from rdk.evaluate.loops import Loops
from rdk.evaluate.own_head import check_head
from rdk.evaluate.prompts import choose_requests, encode_prompts
from rdk.evaluate.reach import reach_of
from rdk.evaluate.results import Comparison, fill_figures
from rdk.evaluate.settings import Setting, choose_settings, named_maps
from rdk.evaluate.speed import Speed, cycle_of
from rdk.evaluate.sweep import coverage_curves, sweep
from rdk.evaluate.trace import Tracer
from rdk.files import StrPath
from rdk.heads.head import Head
from rdk.heads.registry import HEADS
from rdk.maps.checks import load_probs
from rdk.models.placement import LoadOptions
from rdk.progress import Progress, Tally, silent
from rdk.sampling import Sampling
from rdk.serving.lines import Lines
from rdk.stats.statistics import Statistics
from rdk.store.bundle import open_bundle
from rdk.store.materials import Shelf, make_head
from rdk.store.recommendation import remember

_MOST_REQUESTS = 4096


@torch.no_grad()
def compare(
    bundle: StrPath,
    *,
    model: StrPath | None = None,
    draft: StrPath | None = None,
    prompts: Data = (),
    limit: int | None = None,
    heads: Sequence[str | type[Head]] = (),
    maps: Sequence[StrPath] = (),
    sizes: Sequence[int | str] = (),
    by: Sequence[str] = (),
    probs: StrPath | None = None,
    decode: bool = False,
    batch: int = 1,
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
    rankings `by` cut at each of `sizes`. `decode` also measures true accept length. Speed
    is for `batch` requests at a time. `model` and `draft` are the bundle's, if they have moved.
    """
    call = spelt_call(compare, locals())
    within(1, _MOST_REQUESTS, "the batch", batch)
    opened = with_models(built := open_bundle(bundle), model, draft)
    shelf, reader = Shelf(opened), Reader(as_corpus(prompts), by_line=True)
    about, options = opened.about, LoadOptions.choose(device, dtype)
    requests = choose_requests(reader, limit)
    settings = choose_settings(shelf, heads, maps, sizes, by)
    weaker = None if probs is None else load_probs(Path(probs), about.vocabulary.size)
    statistics = shelf.statistics if opened.has_statistics else Statistics.empty(0)
    decoder = Decoder.load(opened, tree, sampling, options, trust_remote_code)

    def make(setting: Setting) -> Head:
        output, sampled = decoder.drafter.output, not decoder.sampling.greedy
        return make_head(setting.kind, output, shelf, setting.hot, weaker, sampled=sampled)

    for one_of_a_kind in {setting.kind: setting for setting in settings}.values():
        check_head(make(one_of_a_kind))  # fail before long work
    decoder.check_room(1, max_new_tokens, verifying=decode)
    room = decoder.room(verifying=decode) - max_new_tokens
    encoder = decoder.target.source.encoder
    asked = encode_prompts(requests, reader, encoder, room, statistics.shingles)
    notes: list[str] = []

    def warn(message: str) -> None:
        notes.append(message)
        warnings.warn(message, RdkWarning, stacklevel=4)

    if about.models.draft and not built.about.models.draft:
        warn("the sketch and boosted heads are left out: `rdk build --draft` fits them")
    if seen := sum(prompt.seen for prompt in asked):
        warn(f"{seen} of the {len(asked)} prompts overlap the calibration text")
    texts = [prompt.ids for prompt in asked]
    context = sum(map(len, texts)) // len(texts) + max_new_tokens // 2
    cycle = cycle_of(about.models, decoder.shape, batch, context, decoder.drafter.output)
    with (tracer := Tracer(decoder, max_new_tokens, seed)).caching():
        with Tally(progress, "Running the target", tracer.work(texts)) as tally:
            written = {i: own.answer.tolist() for i, own in tracer.traces(asked, tally.add)}
        stage = "Decoding" if decode else "Scoring heads"
        with Tally(progress, stage, len(asked) * len(settings)) as tally:
            sums = sweep(settings, make, tracer, asked, cycle, decode, tally)

    answers = torch.tensor([token for answer in written.values() for token in answer])
    loops = Loops.of([written[index] for index in range(len(asked))])
    conversations = [prompt.conversation for prompt in asked]
    rows, categories = [setting.row for setting in settings], [p.category for p in asked]
    metric = "agreement" if decoder.sampling.greedy else "overlap"
    speedup = Speed(cycle, metric, rows[0]).over_full
    drawn = fill_figures(
        rows, sums, categories, metric, speedup, conversations=conversations, looping=loops.prompts
    )
    boosted = next((sums[i] for i, row in enumerate(rows) if row.head == "boosted"), None)
    if reach := reach_of(decoder, answers, categories, sums[0], boosted):
        rows[0].note = f"{reach.rows:,} of {reach.vocabulary:,} tokens"

    source = ", ".join(reader.names) or "built-in, model-written"
    evidence = f"{len(asked):,} prompt{'s' * (len(asked) > 1)} ({source})"
    if not decoder.sampling.greedy:
        evidence += f" at temperature {decoder.sampling.temperature:g}"
        evidence += ", with rejection sampling" * decoder.samples_drafts
    if small := too_few(conversations, len(answers)):
        warn(small)
    own_heads = {Path(x).stem: x for x in heads if isinstance(x, str) and x not in HEADS}
    lines = Lines(
        opened, str(decoder.shape), own_heads, named_maps(maps), probs, decoder.samples_drafts
    )
    for name in lines.unsampled():
        warn(f"{name} takes this drafter's top tokens, so its accept length will differ")
    speeds = [own["speedup"] for own in drawn]
    chosen = recommend(rows, speeds, cycle, evidence, lines, rough=bool(small))
    if not (small or heads) and built.about.models.draft:
        remember(chosen, opened)  # for `rdk show`, as it weighed every head on real prompts

    described = {
        **opened.manifest["models"],
        "prompts": len(asked),
        "source": source,
        "positions": len(answers),
        "max_new_tokens": max_new_tokens,
        "tree": str(decoder.shape),
        **asdict(decoder.sampling),
        "seed": seed,
        "device": cycle.card.name,
        "batch": batch,
        "dtype": options.dtype_name,
    }
    return Comparison(
        rows,
        metric,
        described,
        advice=str(chosen),
        recommended=None if chosen.setting == "full" else chosen.setting,
        coverage=coverage_curves(statistics, answers) if opened.has_statistics else {},
        warnings=notes,
        recommendation=chosen,
        reach=reach,
        bundle_hash=opened.digest,
        command=call,
        loops=loops,
    )
