"""`rdk check`: judging a map, probability file or bundle against a model, without its weights."""

from rdk.arguments import check_tokens
from rdk.corpus.sources import Data, Reader, as_corpus
from rdk.corpus.turns import take_turns
from rdk.errors import RdkError
from rdk.files import StrPath
from rdk.maps.coverage import coverage
from rdk.models.source import ModelSource
from rdk.store.hub import located
from rdk.store.verdict import Verdict, judge

COVERAGE_TOKENS = 1_000_000


def check(
    file: StrPath,
    model: StrPath,
    *,
    data: Data = (),
    tokens: int = COVERAGE_TOKENS,
    values: str | None = None,
    trust_remote_code: bool = False,
) -> Verdict:
    """Raises `RdkError`, naming the cause, if an engine would fail on `file` or misread it."""
    check_tokens(tokens)
    source, reader = ModelSource(model, trust_remote_code), Reader(as_corpus(data))
    vocabulary, notes = source.vocabulary_at_best()
    if reader.names and notes:
        raise RdkError(f"coverage needs a tokenizer: {notes[0]}")
    spell = str if notes else source.tokenizer.convert_ids_to_tokens
    verdict, ids = judge(located(file), str(model), vocabulary, values, spell)
    verdict.warnings[:0] = notes
    if reader.names:
        excerpts = take_turns(reader, source.encoder, tokens)
        verdict.coverage = coverage(set(ids.tolist()), excerpts, source.encoder)
        reader.report()
    return verdict
