"""Judging a map, probability file or bundle against a vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.maps.checks import load_map, load_probs
from rdk.maps.coverage import Coverage
from rdk.maps.filler import MOSTLY, filler_in
from rdk.maps.load import HeadWithoutMap, has_every_token, is_torch_file, read_map
from rdk.store.bundle import MAPS, Bundle, open_bundle, verify
from rdk.store.contents import sketch_of, statistics_of
from rdk.store.manifest import MANIFEST
from rdk.store.origin import Origin, read_origin
from rdk.tensor_files import as_vector, load_pt
from rdk.vocabulary import Vocabulary


@dataclass
class Verdict:
    """Of a file with no errors."""

    kind: str  # "token map", "probabilities" or "bundle"
    size: int  # its ids, or its probabilities; of a bundle, the recommended map's ids
    warnings: list[str] = field(default_factory=list)
    coverage: dict[str, Coverage] = field(default_factory=dict)  # "all", and then by script


def judge(
    path: Path,
    model: str,
    vocabulary: Vocabulary,
    values: str | None = None,
    spell: Callable[[int], str] = str,
) -> tuple[Verdict, Tensor]:
    """With the ids that the file lets a drafter draft. Raises if an engine would misread it."""
    bundle = open_bundle(path) if (path / MANIFEST).is_file() else None
    notes = []
    if origin := Origin.of(bundle.about) if bundle else read_origin(path):
        origin.check(path, model, vocabulary)
    else:
        notes.append(f"{path} has no fingerprint beside it, so it could be for another tokenizer")
    if _holds_probabilities(path):
        ids = load_probs(path, vocabulary.size).nonzero()[:, 0]
        return Verdict("probabilities", vocabulary.size, notes), ids
    try:
        ids = (
            _check_bundle(bundle, vocabulary)
            if bundle
            else read_map(path, vocabulary.size, values).ids
        )
    except HeadWithoutMap as head:
        if not has_every_token(head.rows, vocabulary):
            raise
        ids = torch.arange(vocabulary.tokens)  # a row for every token, and perhaps padding
    kind = "bundle" if bundle else "token map"
    return Verdict(kind, len(ids), notes + _omissions(ids, vocabulary, spell)), ids


def _check_bundle(bundle: Bundle, vocabulary: Vocabulary) -> Tensor:
    if (size := bundle.about.vocabulary.size) != vocabulary.size:
        raise RdkError(f"{bundle.path} is for a vocab_size of {size:,}, not {vocabulary.size:,}")
    verify(bundle)
    if bundle.has_statistics:
        statistics_of(bundle)
    if bundle.about.sketch:
        sketch_of(bundle)
    return load_map(bundle.path / MAPS["blend"], vocabulary.size)


def _omissions(ids: Tensor, vocabulary: Vocabulary, spell: Callable[[int], str]) -> list[str]:
    """What costs a map acceptance, though an engine would run with it."""
    kept, notes = set(ids.tolist()), []
    if int(ids.max()) + 1 == len(ids) < vocabulary.tokens:
        notes.append(
            f"the map is just the ids 0 to {len(ids) - 1:,}, which looks like a placeholder: "
            "a d2t of zeros that was never filled in gives this"
        )
    elif len(ids) < vocabulary.tokens and (filler := filler_in(ids.tolist())) > MOSTLY:
        notes.append(f"{filler:.0f}% of the map is just the lowest ids, as filler would be")
    if stops := [token for token in vocabulary.stop_ids if token not in kept]:
        notes.append(f"stop tokens are missing, and can never be drafted: {str(stops)[1:-1]}")
    if added := [spell(token) for token in vocabulary.added_ids if token not in kept]:
        some = ", ".join(added[:12]) + ", ..." * (len(added) > 12)
        notes.append(f"added tokens that the model writes are missing: {some}")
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
