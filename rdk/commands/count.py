"""`rdk count`: token frequencies, from the tokenizer alone."""

from rdk.arguments import check_tokens
from rdk.calibrate.counted_text import pass_that_counts
from rdk.corpus.sources import Data, Reader, as_corpus
from rdk.errors import RdkError
from rdk.files import StrPath
from rdk.maps.select import map_size
from rdk.models.source import ModelSource
from rdk.progress import Progress, Tally, silent
from rdk.ranks import Ranks
from rdk.store.bundle import COUNTED, Bundle, open_bundle
from rdk.store.contents import write_bundle
from rdk.store.manifest import Manifest, Models, Settings, Text
from rdk.store.workspace import workspace


def count(
    model: StrPath,
    out: StrPath,
    *,
    data: Data,
    tokens: int | None = None,
    size: int | str | None = None,
    trust_remote_code: bool = False,
    force: bool = False,
    progress: Progress = silent,
) -> Bundle:
    """Write a bundle of token frequencies to `out`. Downloads no weights."""
    source, corpus = ModelSource(model, trust_remote_code), as_corpus(data)
    check_tokens(tokens)
    if not corpus.sources:
        raise RdkError("counting needs at least one source of data")
    with workspace(out, Ranks.join(), COUNTED, force=force) as work:
        reader, size = Reader(corpus, ranks=work.ranks.size), map_size(size, source.vocabulary)
        with Tally(progress, "Counting", tokens) as tally:
            statistics = pass_that_counts(reader, source.encoder, tokens, tally).run(work)
        if work.ranks.rank == 0:
            reader.report()
            if not statistics.counts.any():
                raise RdkError(f"{', '.join(reader.names)} holds no text")
            about = Manifest(
                models=Models(source.name),
                serving=source.serving,
                data=Text.of(reader, float(statistics.counts.sum())),
                settings=Settings(size, tokens),
                vocabulary=source.vocabulary,
            )
            write_bundle(work.staging, about, statistics)
    return open_bundle(out)
