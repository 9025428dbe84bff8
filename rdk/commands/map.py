"""`rdk map`: a token map of any size, from statistics that are already there."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from rdk.arguments import parse_size
from rdk.errors import RdkError
from rdk.files import StrPath
from rdk.maps.checks import checked_ids, holds_integers
from rdk.maps.load import is_torch_file, read_file
from rdk.maps.select import scores, select, size_to_cover, top_ids, warn_if_filled
from rdk.store.bundle import open_bundle
from rdk.store.contents import statistics_of
from rdk.store.exports import export_map
from rdk.store.hub import is_repo
from rdk.store.origin import Origin, read_origin
from rdk.tensor_files import as_vector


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
    force: bool = False,
) -> list[int]:
    """Write a token map, and return its ids, the best first.

    It has `size` ids, or a percentage such as "25%"; or the fewest that hold the share `coverage`.
    `source` is a bundle, or a .pt of scores whose plain top is taken. `by` is "freq", "var",
    "mean" or "blend": by default "blend", or "freq" for a bundle of counts alone. `force`
    replaces a file that is not as RDK wrote it.
    """
    if (size is None) == (coverage is None):
        raise RdkError("give either --size or --coverage")
    bundle = open_bundle(source) if is_repo(source) or Path(source).is_dir() else None
    source, out = Path(bundle or source), Path(out)
    if bundle:
        statistics, vocabulary = statistics_of(bundle), bundle.about.vocabulary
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
        if by == "blend":  # which gives every id a score, if only for its place
            values = statistics.expected_counts
        origin: Origin | None = Origin.of(bundle.about)
        vocab_size = vocab_size or vocabulary.size
    else:
        origin = read_origin(source)
        values, vocab_size = _load_scores(source, vocab_size or getattr(origin, "vocab_size", None))
        if vocab_size is None and size and ("%" in str(size) or parse_size(size, 0) > len(values)):
            raise RdkError(
                f"{source} has only the ids that were seen, so it cannot tell what {size} of the "
                "vocabulary is: give --vocab-size"
            )
        if coverage is not None:
            size = size_to_cover(coverage, values, values)
        ids = top_ids(values, parse_size(size or 0, len(values)))
    if values.min() >= 0:
        warn_if_filled(values, len(ids))
    export_map(ids, source, out, format, vocab_size, origin, force=force)
    return ids


def _load_scores(path: Path, vocab_size: int | None) -> tuple[Tensor, int | None]:
    """A vector, or ids with their counts, as speculators keeps them; and V, if that is known."""
    content = read_file(path)
    if isinstance(content, Mapping) and content.keys() == {"ids", "counts"}:  # a table
        checked_ids(as_vector(content["ids"], path), vocab_size, path)
        content = dict(zip(content["ids"], content["counts"], strict=True))
    elif isinstance(content, Mapping):  # JSON has its keys as strings
        content = {
            int(k) if isinstance(k, str) and k.isdecimal() else k: v for k, v in content.items()
        }
    elif not is_torch_file(path) and not isinstance(content, Tensor):
        raise RdkError(f"{path} is a plain list: scores come as a .pt, or with the id of each")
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
