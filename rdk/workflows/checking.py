"""`rdk check`: judging a map, probability file or bundle against a model, without its weights."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from rdk import bundle
from rdk.corpus.encoding import Encoder
from rdk.corpus.reading import take_turns
from rdk.corpus.sources import Data, Reader, as_corpus
from rdk.errors import RdkError
from rdk.files import StrPath, as_vector, load_pt
from rdk.heads.sketch.storage import load_sketch
from rdk.maps.checks import load_map, load_probs
from rdk.maps.coverage import Coverage, coverage
from rdk.maps.origin import read_origin
from rdk.maps.reading import is_torch_file, read_map
from rdk.models.loading import load_tokenizer
from rdk.models.vocabulary import Vocabulary, read_vocabulary
from rdk.workflows.counting import check_tokens

COVERAGE_TOKENS = 1_000_000


@dataclass
class Verdict:
    """Of a file with no errors."""

    kind: str  # "token map", "probabilities" or "bundle"
    size: int  # its ids, or its probabilities; of a bundle, the recommended map's ids
    warnings: list[str] = field(default_factory=list)
    coverage: dict[str, Coverage] = field(default_factory=dict)  # "all", and then by script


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
    path, model = Path(file), str(model)
    check_tokens(tokens)
    reader = Reader(as_corpus(data))
    tokenizer, vocabulary, notes = read_model(model, trust_remote_code)
    if reader.names and tokenizer is None:
        raise RdkError(f"coverage needs a tokenizer: {notes[0]}")

    is_bundle = (path / bundle.MANIFEST).is_file()
    origin = bundle.origin_of(bundle.open_bundle(path)) if is_bundle else read_origin(path)
    if origin is None:
        notes.append(f"{path} has no fingerprint beside it, so it could be for another tokenizer")
    else:
        origin.check(path, model, vocabulary)

    if is_bundle:
        ids = _check_bundle(bundle.open_bundle(path), vocabulary)
        verdict = Verdict("bundle", len(ids), notes + omissions(ids, vocabulary))
    elif _holds_probabilities(path):
        ids = load_probs(path, vocabulary.size).nonzero()[:, 0]
        verdict = Verdict("probabilities", vocabulary.size, notes)
    else:
        ids = read_map(path, vocabulary.size, values).ids
        verdict = Verdict("token map", len(ids), notes + omissions(ids, vocabulary))
    if reader.names:
        encoder = Encoder(tokenizer, vocabulary.size)
        verdict.coverage = coverage(set(ids.tolist()), take_turns(reader, encoder, tokens), encoder)
        reader.faults.warn()
    return verdict


def read_model(model: str, trust_remote_code: bool) -> tuple[Any, Vocabulary, list[str]]:
    """The tokenizer if it loads, the vocabulary, and a warning if it does not."""
    try:
        tokenizer, notes = load_tokenizer(model, trust_remote_code), []
    except RdkError as error:
        tokenizer, notes = None, [f"only the model's config could be used: {error}"]
    return tokenizer, read_vocabulary(model, tokenizer, trust_remote_code), notes


def omissions(ids: Tensor, vocabulary: Vocabulary) -> list[str]:
    """What costs a map acceptance, though an engine would run with it."""
    kept, notes = set(ids.tolist()), []
    if stops := [token for token in vocabulary.stop_ids if token not in kept]:
        notes.append(f"stop tokens are missing, and can never be drafted: {str(stops)[1:-1]}")
    if missing := sum(token not in kept for token in vocabulary.byte_ids):
        notes.append(
            f"{missing} of the {len(vocabulary.byte_ids)} single-byte tokens are missing, so "
            "accented and non-Latin text may draft badly"
        )
    if padding := sum(token >= vocabulary.tokens for token in kept):
        notes.append(f"{padding:,} ids are padding, which the tokenizer never gives")
    return notes


def _holds_probabilities(path: Path) -> bool:
    """Floats that are all whole numbers, up past 1, are a map in the wrong dtype."""
    if not is_torch_file(path) or isinstance(content := load_pt(path), dict):
        return False
    vector = as_vector(content, path)
    return vector.is_floating_point() and not (
        vector.max() > 1 and bool((vector == vector.round()).all())
    )


def _check_bundle(opened: bundle.Bundle, vocabulary: Vocabulary) -> Tensor:
    if (size := bundle.vocabulary_of(opened).size) != vocabulary.size:
        raise RdkError(f"{opened.path} is for a vocab_size of {size:,}, not {vocabulary.size:,}")
    bundle.verify(opened)
    bundle.statistics_of(opened)
    if opened.manifest["sketch"]:
        load_sketch(opened)
    return load_map(opened.path / bundle.MAPS["blend"], vocabulary.size)
