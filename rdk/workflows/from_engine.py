"""`rdk build --from-record` and `--engine sglang`: a bundle from states that SGLang recorded."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice, starmap
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from rdk import bundle
from rdk.bundle import Bundle
from rdk.corpus.encoding import Encoder
from rdk.corpus.passage import chunks
from rdk.corpus.sources import Data, Reader, as_corpus
from rdk.corpus.writing import SAMPLING, builtin_prompts, share_out
from rdk.decoding.tree import TreeShape
from rdk.errors import RdkError
from rdk.files import StrPath, model_reference
from rdk.manifest import Models, Settings, Text
from rdk.maps.select import map_size, warn_if_filled
from rdk.models.loading import choose_device, load_config, load_tokenizer
from rdk.models.pair import algorithm_of
from rdk.models.vocabulary import read_vocabulary
from rdk.progress import Progress, Tally, silent
from rdk.records import read_record
from rdk.sglang.job import Batch, run_job
from rdk.stats.shingles import shingles, union
from rdk.workflows.assembly import fit_and_measure, write_maps
from rdk.workflows.building import default_tokens
from rdk.workflows.counting import check_tokens, data_section
from rdk.workflows.workspace import workspace

_BATCH = 32  # requests: the recorder takes a few of them in each cycle
_SLACK = 8  # positions that the engine keeps free at the end of the context
_RECORDED = bundle.COUNTED | {bundle.SKETCH}


def build_from_record(
    record: StrPath,
    out: StrPath,
    *,
    model: StrPath | None = None,
    size: int | str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> Bundle:
    """Fit the sketch and the frequency map. `model` is the target, if it has moved since."""
    with workspace(out, writes=_RECORDED) as work:
        _fit(Path(record), work.staging, model, size, device, trust_remote_code, progress)
    return bundle.open_bundle(out)


def build_in_sglang(
    model: StrPath,
    out: StrPath,
    *,
    draft: StrPath | None = None,
    data: Data = (),
    tokens: int | None = None,
    size: int | str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    server_args: Sequence[str] = (),
    progress: Progress = silent,
) -> Bundle:
    """Record while SGLang answers the built-in prompts, or those in `data`, and fit on that.

    With no `draft`, the model's own MTP layer drafts. `server_args` come last, and so prevail.
    """
    model, place = model_reference(model), choose_device(device)
    check_tokens(tokens, written=True)
    reader = Reader(as_corpus(data), by_line=True)
    tokenizer = load_tokenizer(model, trust_remote_code)
    vocabulary = read_vocabulary(model, tokenizer, trust_remote_code)
    map_size(size, vocabulary)

    tokens, encoder = tokens or default_tokens(place), Encoder(tokenizer, vocabulary.size)
    context = getattr(
        load_config(model, trust_remote_code).get_text_config(), "max_position_embeddings", 4096
    )
    sources = [
        (encoder.prompts(islice(stream.documents, tokens // 48 + 1), reader), stream.weight)
        for stream in reader.streams()
    ] or [(encoder.prompts(builtin_prompts(), reader), 1)]
    count, length = share_out(tokens, sum(len(prompts) for prompts, _ in sources), context)
    sampling = {"temperature": SAMPLING.temperature, "max_new_tokens": length}
    requests = [(ids[length + _SLACK - context :], sampling) for ids in _in_turn(sources, count)]
    batches: list[Batch] = list(chunks(requests, lambda _: 1, _BATCH))

    algorithm = "NEXTN" if draft is None else algorithm_of(model_reference(draft))
    flags = ["--model-path", model, "--speculative-algorithm", algorithm, "--device", place.type]
    flags += ["--speculative-draft-model-path", model_reference(draft)] if draft else []
    flags += ["--base-gpu-id", str(place.index)] if place.index else []
    flags += ["--dtype", dtype] if dtype else []
    flags += ["--trust-remote-code"] * trust_remote_code + TreeShape.usual_for(
        algorithm
    ).server_args()
    with workspace(out, writes=_RECORDED) as work, TemporaryDirectory(prefix="rdk-") as record:
        with Tally(progress, "Recording in SGLang", count * length) as tally:
            flags += [*server_args, "--speculative-rdk-record", record]
            run_job(flags, batches, on_batch=lambda index: tally.add(len(batches[index]) * length))
        prompts = union(*(shingles(torch.tensor(ids)) for ids, _ in requests))
        _fit(
            Path(record),
            work.staging,
            model,
            size,
            device,
            trust_remote_code,
            progress,
            (reader, prompts),
        )
    reader.faults.warn()
    return bundle.open_bundle(out)


def _in_turn(sources: Sequence[tuple[list[list[int]], float]], count: int) -> list[list[int]]:
    """`count` prompts. Each source gives a share in proportion to its weight, again if need be."""

    def placed(prompts: list[list[int]], weight: float) -> Iterator[tuple[float, list[int]]]:
        return ((turn / weight, ids) for turn, ids in enumerate(cycle(prompts)))

    merged = heapq.merge(*starmap(placed, sources), key=lambda pair: pair[0])
    return [ids for _, ids in islice(merged, count)]


@torch.no_grad()
def _fit(
    source: Path,
    folder: Path,
    model: StrPath | None,
    size: int | str | None,
    device: str | None,
    trust_remote_code: bool,
    progress: Progress,
    asked: tuple[Reader, torch.Tensor] | None = None,  # the prompts' reader and shingles
) -> None:
    record = read_record(source)
    target = record.about.models.target if model is None else model_reference(model)
    vocabulary = read_vocabulary(
        target, load_tokenizer(target, trust_remote_code), trust_remote_code
    )
    if vocabulary.size != record.output.vocab_size:
        raise RdkError(
            f"{source} is for a vocab_size of {record.output.vocab_size:,}, not that of {target}"
        )
    size = map_size(size, vocabulary)
    statistics = record.gathered.fit + record.gathered.rest
    if not len(record.gathered.held_out) or not record.gathered.fit.drafter.count:
        raise RdkError(f"{source} has too few requests to fit on some and measure on the rest")
    if asked:
        statistics = replace(statistics, shingles=asked[1])
    warn_if_filled(statistics.counts, size)
    write_maps(folder, statistics, vocabulary, size)
    output = replace(record.output, weight=record.output.weight.to(choose_device(device)))
    models, tokens = record.about.models, int(statistics.counts.sum())
    draft = target if models.draft == models.target else models.draft
    bundle.write_core(
        folder,
        vocabulary,
        statistics,
        models=Models(target, draft, models.algorithm),
        serving=record.about.serving,
        draft_marks=record.about.draft_marks,
        data=data_section(asked[0], statistics.counts)
        if asked
        else Text([str(source)], [], tokens, 0),
        settings=Settings(size, engine="sglang"),
        **fit_and_measure(folder, record.gathered, output, vocabulary, size, progress),
    )
