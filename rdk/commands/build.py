"""`rdk build`: from models and text to a bundle."""

import torch

from rdk.arguments import check_tokens
from rdk.calibrate.assemble import assemble
from rdk.calibrate.given_text import pass_over_given_text
from rdk.calibrate.own_text import default_tokens, pass_over_own_text
from rdk.commands.recommend import recommend_for
from rdk.corpus.sources import Data, Reader, as_corpus
from rdk.drafters.pair import load_pair
from rdk.errors import RdkError
from rdk.files import StrPath, model_reference
from rdk.maps.select import map_size
from rdk.models.marks import marks_of
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource
from rdk.progress import Progress, Tally, silent
from rdk.ranks import Ranks
from rdk.store.bundle import COUNTED, FILES, FROM_TARGET, Bundle, open_bundle
from rdk.store.manifest import Manifest, Models, Settings, Text
from rdk.store.workspace import workspace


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
    force: bool = False,
    progress: Progress = silent,
) -> Bundle:
    """Write a bundle to `out`: maps of `size` ids, probabilities and, given `draft`, fitted heads.

    The target reads up to `tokens` tokens of `data`, or with no data writes up to that many.
    `force` replaces files in `out` that are not as RDK wrote them.
    """
    source, corpus = ModelSource(model, trust_remote_code), as_corpus(data)
    draft = None if draft is None else model_reference(draft)
    options = LoadOptions.choose(device, dtype)
    check_tokens(tokens, written=not corpus.sources)
    tokens = tokens or default_tokens(options.device)
    writes = FILES if draft else COUNTED | FROM_TARGET
    with workspace(out, Ranks.join(), writes, force=force) as work:
        reader, size = Reader(corpus, ranks=work.ranks.size), map_size(size, source.vocabulary)
        pair = load_pair(source, draft, options)
        with Tally(progress, "Reading text" if reader.names else "Writing text", tokens) as tally:
            if reader.names:
                calibration = pass_over_given_text(pair, reader, tokens, tally).run(work)
            else:
                own = pass_over_own_text(pair, tokens, tally, corpus.chat_template_kwargs)
                calibration = own.run(work)
        if work.ranks.rank == 0:
            reader.report()
            whole = calibration.whole
            if not whole.target.mean.isfinite().all() or (draft and not whole.drafter.count):
                raise RdkError(f"the models overflowed in {options.dtype}: try another --dtype")
            about = Manifest(
                models=Models(source.name, draft, pair.kind),
                serving=pair.serving,
                data=Text.of(reader, float(whole.counts.sum())),
                settings=Settings(size, tokens, str(options.device), options.dtype_name),
                draft_marks=marks_of(draft) if draft else {},
                vocabulary=source.vocabulary,
            )
            # With no drafter, the maps are measured with the target as its own.
            output = pair.drafter.output if pair.drafter else pair.target.output_layer(bias=False)
            hits = assemble(work.staging, about, calibration, output, source, progress)
    bundle = open_bundle(out)
    if work.ranks.rank == 0:
        recommend_for(bundle, output, calibration, hits)
    return bundle
