"""`rdk build`: from models and text to a bundle."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from rdk import bundle
from rdk.bundle import Bundle
from rdk.corpus.encoding import Encoder
from rdk.corpus.passage import Window, batch_tokens, batches
from rdk.corpus.reading import window_batches
from rdk.corpus.sources import Data, Reader, as_corpus
from rdk.corpus.writing import Assignment, assignments, write_passages
from rdk.errors import RdkError
from rdk.files import StrPath, model_reference
from rdk.manifest import Models, Serving, Settings
from rdk.maps.select import map_size
from rdk.models.drafter import OutputLayer
from rdk.models.identity import marks_of
from rdk.models.loading import Loading, load_tokenizer, own_dtype
from rdk.models.pair import Pair, load_pair
from rdk.models.vocabulary import read_vocabulary
from rdk.progress import Progress, Tally, silent
from rdk.stats.gather import Gathered, gather
from rdk.workflows.assembly import fit_and_measure, write_maps
from rdk.workflows.counting import check_tokens, data_section, open_reader
from rdk.workflows.ranks import Ranks
from rdk.workflows.resumable import Pass
from rdk.workflows.workspace import workspace


@torch.no_grad()
def build(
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
    progress: Progress = silent,
) -> Bundle:
    """Write a bundle to `out`: maps of `size` ids, probabilities and, given `draft`, the sketch.

    The target reads up to `tokens` tokens of `data`, or with no data writes up to that many.
    """
    model, draft = model_reference(model), None if draft is None else model_reference(draft)
    check_tokens(tokens, written=not as_corpus(data).sources)
    options = Loading.choose(device, dtype, trust_remote_code)
    tokens = tokens or default_tokens(options.device)
    writes = bundle.FILES if draft else bundle.FILES - {bundle.SKETCH}
    with workspace(out, Ranks.join(), writes) as work:
        reader = open_reader(as_corpus(data), work.ranks)
        tokenizer = load_tokenizer(model, trust_remote_code)
        size = map_size(size, read_vocabulary(model, tokenizer, trust_remote_code))
        pair = load_pair(model, draft, options)
        with Tally(progress, "Reading text" if reader.names else "Writing text", tokens) as tally:
            calibration = (
                reading(pair, reader, tokens, tally)
                if reader.names
                else _writing(pair, tokens, tally)
            )
            gathered = calibration.run(work)
        if work.ranks.rank == 0:
            reader.faults.warn()
            dtype = str(options.dtype).removeprefix("torch.")
            _assemble(
                work.staging,
                pair,
                gathered,
                size,
                progress,
                models=Models(model, draft, pair.drafter.algorithm if pair.drafter else None),
                serving=Serving(None, own_dtype(model, trust_remote_code), trust_remote_code),
                data=data_section(reader, gathered.fit.counts + gathered.rest.counts),
                settings=Settings(size, tokens, str(options.device), dtype),
                draft_marks=marks_of(draft) if draft else {},
            )
    return bundle.open_bundle(out)


def default_tokens(device: torch.device) -> int:
    return 20_000 if device.type == "cpu" else 400_000


def reading(pair: Pair, reader: Reader, tokens: int, tally: Tally) -> Pass[list[Window], Gathered]:
    encoder = Encoder(pair.tokenizer, pair.vocabulary.size)

    def units() -> Iterable[list[Window]]:
        tally.reset()
        return window_batches(pair.target, encoder, reader, tokens)

    def passed(windows: list[Window]) -> None:
        tally.add(sum(len(window.tokens) for window in windows))

    def add(so_far: Gathered, number: int, windows: list[Window]) -> Gathered:
        passages = list(zip(windows, pair.target.states([w.ids for w in windows]), strict=True))
        so_far = gather(
            so_far, pair.target, pair.drafter, passages, torch.Generator().manual_seed(number)
        )
        passed(windows)
        return so_far

    return Pass(pair.digest(), units, _content, add, passed, Gathered.empty(pair.vocabulary.size))


def _writing(pair: Pair, tokens: int, tally: Tally) -> Pass[Assignment, Gathered]:
    target, stops = pair.target, pair.vocabulary.stop_ids
    plan = assignments(target, Encoder(pair.tokenizer, pair.vocabulary.size), tokens)

    def units() -> Iterable[Assignment]:
        tally.reset()
        return plan

    def add(so_far: Gathered, number: int, assignment: Assignment) -> Gathered:
        passages = write_passages(target, assignment, stops, number, tally.add)
        generator = torch.Generator().manual_seed(len(plan) + number)
        for batch in batches(
            passages, lambda passage: len(passage[0].ids), batch_tokens(target.device)
        ):
            so_far = gather(so_far, target, pair.drafter, batch, generator)
        return so_far

    return Pass(
        key=(pair.digest(), stops, plan[0].length),
        units=units,
        content=lambda assignment: _content(assignment.prompts),
        add=add,
        passed_over=lambda assignment: tally.add(len(assignment.prompts) * assignment.length),
        empty=Gathered.empty(pair.vocabulary.size),
    )


def _content(windows: Sequence[Window]) -> bytes:
    return repr(
        [(w.ids.tolist(), w.tokens.tolist(), w.held_out, w.weight) for w in windows]
    ).encode()


def _assemble(
    folder: Path, pair: Pair, gathered: Gathered, size: int, progress: Progress, **sections: Any
) -> None:
    target, vocabulary, statistics = pair.target, pair.vocabulary, gathered.fit + gathered.rest
    if not statistics.target.mean.isfinite().all() or (
        pair.drafter and not gathered.fit.drafter.count
    ):
        raise RdkError(f"the models overflowed in {target.model.dtype}: try another --dtype")
    write_maps(folder, statistics, vocabulary, size)
    if pair.drafter:
        output = pair.drafter.output
    else:  # the maps are measured with the target as its own drafter
        output = OutputLayer(
            target.head_weight(ignore_bias=True), vocabulary.size, shaping=target.shaping
        )
    sections |= fit_and_measure(folder, gathered, output, vocabulary, size, progress)
    bundle.write_core(folder, vocabulary, statistics, **sections)
