"""`rdk map`, `rdk convert` and `rdk probs`: files for engines, from what is already there."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from rdk.bundle import FILES, MANIFEST, MAPS, open_bundle, origin_of, statistics_of, vocabulary_of
from rdk.errors import RdkError, RdkWarning
from rdk.files import StrPath, as_vector, load_pt, real_path, save_pt
from rdk.maps.checks import checked_ids, holds_integers
from rdk.maps.origin import Origin, read_origin, save_origin
from rdk.maps.probs import probabilities
from rdk.maps.reading import read_map
from rdk.maps.select import parse_size, scores, select, size_to_cover, top_ids, warn_if_filled
from rdk.maps.writing import choose_format, files_of, save_map


def write_map(
    source: StrPath,
    out: StrPath,
    *,
    size: int | str | None = None,
    coverage: float | None = None,
    by: str | None = None,
    keep_bytes: bool = True,
    format: str | None = None,
    vocab_size: int | None = None,
) -> list[int]:
    """Write a token map, and return its ids, the best first.

    It has `size` ids, or a percentage such as "25%"; or the fewest that hold the share `coverage`.
    `source` is a bundle, or a .pt of scores whose plain top is taken. `by` is "freq", "var",
    "mean" or "blend": by default "blend", or "freq" for a bundle of counts alone.
    """
    source, out = Path(source), Path(out)
    if (size is None) == (coverage is None):
        raise RdkError("give either --size or --coverage")
    if source.is_dir():
        bundle = open_bundle(source)
        statistics, vocabulary = statistics_of(bundle), vocabulary_of(bundle)
        by = by or ("blend" if statistics.target.count else "freq")
        values = scores(statistics, by)[: vocabulary.tokens]
        if coverage is not None:
            mass = statistics.counts.double() if by == "freq" else statistics.expected_counts
            size = size_to_cover(
                coverage, values, mass[: len(values)], vocabulary.kept_ids(keep_bytes)
            )
        ids = select(
            statistics, vocabulary, by, parse_size(size or 0, len(values)), keep_bytes=keep_bytes
        )
        origin: Origin | None = origin_of(bundle)
        vocab_size = vocab_size or vocabulary.size
    else:
        origin = read_origin(source)
        values, vocab_size = _load_scores(source, vocab_size)
        if coverage is not None:
            size = size_to_cover(coverage, values, values)
        ids = top_ids(values, parse_size(size or 0, len(values)))
    if values.min() >= 0:
        warn_if_filled(values, len(ids))
    _save(ids, source, out, format, vocab_size, origin)
    return ids


def convert(
    source: StrPath,
    out: StrPath,
    *,
    format: str | None = None,
    vocab_size: int | None = None,
    values: str | None = None,
) -> list[int]:
    """Write the map in `source`, of any format, in another. Returns its ids.

    `values` says whether a vector that could be either holds "ids" or "offsets".
    """
    source, out = Path(source), Path(out)
    if (source / MANIFEST).is_file():
        source = open_bundle(source).file(MAPS["blend"])
    origin = read_origin(source)
    found = read_map(source, vocab_size, values)
    ids: list[int] = found.ids.tolist()
    if found.head_rows and ids != sorted(ids) and format in ("d2t", "speculators", "trtllm"):
        message = f"the head in {source} has its rows in another order than the sorted map written"
        warnings.warn(message, RdkWarning, stacklevel=2)
    _save(
        ids,
        source,
        out,
        format,
        found.vocab_size or (origin.vocab_size if origin else None),
        origin,
    )
    return ids


def write_probs(
    bundle: StrPath, out: StrPath, *, by: str | None = None, smoothing: float = 1.0
) -> Tensor:
    """Write the weaker-drafter probability file, float32 [V], and return it.

    `by` is "mean", the default where the bundle has it, or "freq": the counts plus `smoothing`.
    """
    opened = open_bundle(bundle)
    probs = probabilities(statistics_of(opened), vocabulary_of(opened), by, smoothing)
    check_not_input(Path(out), opened.path)
    save_pt(probs, Path(out))
    save_origin(origin_of(opened), Path(out))
    return probs


def _save(
    ids: list[int],
    source: Path,
    out: Path,
    format: str | None,
    vocab_size: int | None,
    origin: Origin | None,
) -> None:
    format = choose_format(format, out)
    checked_ids(torch.tensor(ids), vocab_size, source)
    files = files_of(out, format)
    for file in files:
        check_not_input(file, source)
    save_map(ids, out, format, vocab_size)
    save_origin(origin, files[0])


def _load_scores(path: Path, vocab_size: int | None) -> tuple[Tensor, int | None]:
    """A vector, or speculators' dict from id to count; and V, if that is known."""
    content = load_pt(path)
    if isinstance(content, Mapping):
        ids = checked_ids(as_vector(list(content), path), vocab_size, path)
        values = torch.zeros(vocab_size or int(ids.max()) + 1, dtype=torch.float64)
        return values.index_copy_(
            0, ids, as_vector(list(content.values()), path).double()
        ), vocab_size
    values = as_vector(content, path)
    # Counts over a whole vocabulary always repeat a value. The ids of a map never do.
    if holds_integers(values) and len(values) > 64 and len(values.unique()) == len(values):
        raise RdkError(f"{path} looks like a token map: give a score for each token, or a bundle")
    return values.double(), vocab_size or len(values)


def check_not_input(out: Path, source: Path) -> None:
    """Nor may it be part of a bundle, or a checkpoint's weights."""
    out, source = real_path(out), real_path(source)
    in_bundle = out.name in FILES and (out.parent / MANIFEST).is_file()
    in_source = out.parent == source and out.suffix in (".safetensors", ".bin", ".npy", ".gguf")
    if out.exists() and (out == source or in_bundle or in_source):
        raise RdkError(
            f"will not overwrite {out}: it is part of {'a bundle' if in_bundle else 'the input'}"
        )
