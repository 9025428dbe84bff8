"""`rdk map` and `rdk probs`: files for engines, from statistics that are already there."""

from pathlib import Path

from torch import Tensor

from rdk.bundle import FILES, open_bundle, statistics_of, vocabulary_of
from rdk.errors import RdkError
from rdk.files import StrPath, load_vector, save_pt
from rdk.maps.checks import holds_integers
from rdk.maps.probs import probabilities
from rdk.maps.select import parse_size, scores, select, top_ids, warn_if_filled


def write_map(
    source: StrPath, out: StrPath, *, size: int | str, by: str | None = None, keep_bytes: bool = True
) -> list[int]:
    """Write a token map of `size` ids, or a percentage such as "25%", and return it, best first.

    `source` is a bundle, or a .pt vector of scores whose plain top is taken. `by` is "freq",
    "var", "mean" or "blend": by default "blend", or "freq" for a bundle of counts alone.
    """
    source, out = Path(source), Path(out)
    if source.is_dir():
        bundle = open_bundle(source)
        statistics, vocabulary = statistics_of(bundle), vocabulary_of(bundle)
        by = by or ("blend" if statistics.target.count else "freq")
        values = scores(statistics, by)
        ids = select(statistics, vocabulary, by, parse_size(size, vocabulary.tokens), keep_bytes=keep_bytes)
    else:
        values = _load_scores(source)
        ids = top_ids(values, parse_size(size, len(values)))
    _check_not_input(out, source)
    if values.min() >= 0:
        warn_if_filled(values, len(ids))
    save_pt(ids, out)
    return ids


def write_probs(
    bundle: StrPath, out: StrPath, *, by: str | None = None, smoothing: float = 1.0
) -> Tensor:
    """Write the weaker-drafter probability file, float32 [V], and return it.

    `by` is "mean", the default where the bundle has it, or "freq": the counts plus `smoothing`.
    """
    opened = open_bundle(bundle)
    statistics = statistics_of(opened)
    by = by or ("mean" if statistics.target.count else "freq")
    probs = probabilities(statistics, vocabulary_of(opened), by, smoothing)
    _check_not_input(Path(out), opened.path)
    save_pt(probs, Path(out))
    return probs


def _load_scores(path: Path) -> Tensor:
    values = load_vector(path)
    # Counts over a whole vocabulary always repeat a value. The ids of a map never do.
    if holds_integers(values) and len(values) > 64 and len(values.unique()) == len(values):
        raise RdkError(f"{path} looks like a token map: give a score for each token, or a bundle")
    return values.double()


def _check_not_input(out: Path, source: Path) -> None:
    if out.resolve() in {path.resolve() for path in (source, *(source / name for name in FILES))}:
        raise RdkError(f"will not overwrite {out}: it is part of the input")
