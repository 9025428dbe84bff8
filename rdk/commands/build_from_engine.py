"""`rdk build --from-record` and `--engine`: a bundle from states that an engine recorded."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice, starmap
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from msgspec import structs

from rdk.arguments import check_tokens
from rdk.batching import chunks
from rdk.calibrate.assemble import assemble
from rdk.calibrate.own_text import SAMPLING, SHORTEST, default_tokens, share_out
from rdk.commands.recommend import recommend_for
from rdk.corpus.builtin import builtin_prompts
from rdk.corpus.documents import with_options
from rdk.corpus.sources import Data, Reader, as_corpus
from rdk.drafters.dflash_config import block_shape
from rdk.drafters.kinds import KINDS, MTP
from rdk.drafters.pair import recognise
from rdk.errors import RdkError
from rdk.files import StrPath, model_reference
from rdk.maps.select import map_size
from rdk.models.checkpoint import Checkpoint
from rdk.models.placement import choose_device
from rdk.models.source import ModelSource
from rdk.progress import Progress, Tally, silent
from rdk.serving.engine import Batch, Options, launcher_of
from rdk.serving.process import run_job
from rdk.stats.shingles import shingles, union
from rdk.store.bundle import FILES, FROM_TARGET, Bundle, open_bundle
from rdk.store.manifest import Manifest, Models, Serving, Settings, Text
from rdk.store.record import Record, read_record
from rdk.store.workspace import workspace

_BATCH = 32  # requests: the recorder takes a few of them in each cycle
_LONG = 2048  # tokens of a prompt that count as one request more, so that progress shows
_SLACK = 8  # positions that an engine keeps free at the end of the context
_WRITES = FILES - FROM_TARGET


def build_from_record(
    record: StrPath,
    out: StrPath,
    *,
    model: StrPath | None = None,
    size: int | str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    force: bool = False,
    progress: Progress = silent,
) -> Bundle:
    """Fit the sketch and the frequency map. `model` is the target, if it has moved since."""
    with workspace(out, writes=_WRITES, force=force, private=True) as work:
        recorded = read_record(Path(record))
        source = ModelSource(model or recorded.about.models.target, trust_remote_code)
        text = Text([str(record)], [], int(recorded.calibration.whole.counts.sum()), 0)
        finish = _fit(work.staging, recorded, source, text, size, device, progress)
    finish(bundle := open_bundle(out))
    return bundle


def build_in_engine(
    model: StrPath,
    out: StrPath,
    *,
    engine: str = "sglang",
    draft: StrPath | None = None,
    data: Data = (),
    tokens: int | None = None,
    size: int | str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    server_args: Sequence[str] = (),
    force: bool = False,
    progress: Progress = silent,
) -> Bundle:
    """Record while the engine answers the built-in prompts, or those in `data`, and fit on that.

    With no `draft`, the model's own MTP layer drafts. `server_args` come last, and so prevail.
    """
    source = ModelSource(model, trust_remote_code)
    place = choose_device(device)
    launcher = launcher_of(engine)
    check_tokens(tokens, written=True)
    reader, size = Reader(as_corpus(data), by_line=True), map_size(size, source.vocabulary)
    requests, length = _requests(source, reader, tokens or default_tokens(place))
    batches: list[Batch] = list(chunks(requests, lambda r: 1 + len(r[0]) // _LONG, _BATCH))
    sizes = [sum(len(ids) + length for ids, _ in batch) for batch in batches]
    flags = launcher.model_flags(*_speculating(source, draft))
    flags += [*launcher.device_flags(place.type, place.index, dtype), *server_args]
    with (
        workspace(out, writes=_WRITES, force=force, private=bool(reader.names)) as work,
        TemporaryDirectory(prefix="rdk-") as folder,
    ):
        with Tally(progress, f"Recording in {launcher.NAME}", sum(sizes)) as tally:
            flags += launcher.head_flags(Options(record=folder), flags)
            run_job(launcher, flags, batches, on_batch=lambda index: tally.add(sizes[index]))
        recorded = read_record(Path(folder))
        asked = union(*(shingles(torch.tensor(ids)) for ids, _ in requests))
        fit = replace(recorded.calibration.fit, shingles=asked)
        recorded = replace(recorded, calibration=replace(recorded.calibration, fit=fit))
        text = Text.of(reader, float(recorded.calibration.whole.counts.sum()))
        finish = _fit(work.staging, recorded, source, text, size, device, progress)
    reader.report()
    finish(bundle := open_bundle(out))
    return bundle


build_in_sglang = build_in_engine


def _speculating(source: ModelSource, draft: StrPath | None) -> tuple[Models, Serving]:
    if draft is None:
        return Models(source.name, source.name, MTP), source.serving
    kind = recognise(checkpoint := Checkpoint(model_reference(draft)))[0]
    block = str(block_shape(checkpoint)) if KINDS[kind].is_block else None
    return Models(source.name, checkpoint.name, kind), structs.replace(source.serving, tree=block)


def _requests(source: ModelSource, reader: Reader, tokens: int) -> tuple[Batch, int]:
    """For up to about `tokens` tokens, and the most that each may write."""
    builtin = with_options(builtin_prompts(), reader.corpus.chat_template_kwargs)
    sources = [
        (
            source.encoder.prompts(islice(stream.documents, tokens // SHORTEST + 1), reader),
            stream.weight,
        )
        for stream in reader.streams()
    ] or [(source.encoder.prompts(builtin, reader), 1)]
    count, length = share_out(tokens, sum(len(prompts) for prompts, _ in sources), source.context)
    sampling = {"temperature": SAMPLING.temperature, "max_new_tokens": length}
    longest = source.context - length - _SLACK
    return [(ids[-longest:], sampling) for ids in _in_turn(sources, count)], length


def _in_turn(sources: Sequence[tuple[list[list[int]], float]], count: int) -> list[list[int]]:
    """`count` prompts. Each source gives a share in proportion to its weight, again if need be."""

    def placed(prompts: list[list[int]], weight: float) -> Iterator[tuple[float, list[int]]]:
        return ((turn / weight, ids) for turn, ids in enumerate(cycle(prompts)))

    merged = heapq.merge(*starmap(placed, sources), key=lambda pair: pair[0])
    return [ids for _, ids in islice(merged, count)]


@torch.no_grad()
def _fit(
    folder: Path,
    record: Record,
    source: ModelSource,
    text: Text,
    size: int | str | None,
    device: str | None,
    progress: Progress,
) -> Callable[[Bundle], None]:
    """Gives what is left to do once the bundle is in its place."""
    calibration, models, output = record.calibration, record.about.models, record.output
    if source.vocabulary.size != output.vocab_size:
        raise RdkError(f"{source.name} lacks the record's vocab_size, {output.vocab_size:,}")
    if not len(calibration.held_out) or not calibration.fit.drafter.count:
        raise RdkError(
            "the record has too few requests to fit on some and measure on the rest: record "
            "for longer, or raise --tokens"
        )
    size = map_size(size, source.vocabulary)
    draft = source.name if models.draft == models.target else models.draft
    about = Manifest(
        traffic=bool(text.sources),  # all but the built-in prompts
        models=Models(source.name, draft, models.algorithm),
        serving=record.about.serving,
        data=text,
        settings=Settings(size, engine=record.about.serving.engine or "sglang"),
        draft_marks=record.about.draft_marks,
        vocabulary=source.vocabulary,
    )
    output = output.to(choose_device(device))
    hits = assemble(folder, about, calibration, output, source, progress)
    return lambda bundle: recommend_for(bundle, output, calibration, hits)
