"""Ranking tokens, and cutting a map from the ranking."""

import math
import warnings
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from rdk.arguments import one_of, parse_size
from rdk.errors import RdkError, RdkWarning
from rdk.maps import RANKINGS
from rdk.stats.statistics import Statistics
from rdk.vocabulary import Vocabulary

# The id order counts for as much as this many tokens of text.
_PRIOR_TOKENS = 10_000


def scores(statistics: Statistics, by: str) -> Tensor:
    """float64 [V]: the higher, the more a token is worth keeping."""
    target = statistics.target
    if by == "freq":
        return statistics.counts.double()
    if by == "blend":
        # BPE ids are roughly in order of frequency over far more text than a calibration sees.
        zipf = 1 / (torch.arange(len(statistics.counts), dtype=torch.float64) + 256)
        return statistics.expected_counts + _PRIOR_TOKENS * zipf / zipf.sum()
    one_of(RANKINGS, "ranking", by)
    if not target.count:
        raise RdkError(f"{by!r} needs the target's probabilities: use `rdk build`, not `rdk count`")
    return target.variance if by == "var" else target.mean


def ranking(values: Tensor) -> Tensor:
    """Every id, the highest value first. Of equal values, the lower id comes first."""
    return values.argsort(descending=True, stable=True)


def rankings(statistics: Statistics) -> list[str]:
    """Those that a bundle with these statistics has a map for."""
    return ["freq", "var", "blend"] if statistics.target.count else ["freq", "blend"]


def top_ids(values: Tensor, size: int, keep: Collection[int] = ()) -> list[int]:
    """Exactly `size` ids, best first: those in `keep`, and the best of the others."""
    if not 0 < size <= len(values):
        raise RdkError(f"a map's size must be from 1 to {len(values):,}, not {size:,}")
    order = ranking(values)
    kept = torch.isin(order, torch.tensor(list(keep), dtype=torch.long))
    return order[kept | ((~kept).cumsum(0) <= size - kept.sum())].tolist()


def required_ids(vocabulary: Vocabulary, size: int, *, keep_bytes: bool = True) -> set[int]:
    """The ids that every map keeps. Refuses a size that cannot be met."""
    keep = vocabulary.kept_ids(keep_bytes)
    if not 0 < size <= vocabulary.tokens:
        raise RdkError(f"a map's size must be from 1 to {vocabulary.tokens:,}, not {size:,}")
    if size < len(keep):
        keep = replace(vocabulary, added_ids=[]).kept_ids(keep_bytes)
        if size >= len(keep):
            message = f"{size:,} ids leave no room for the {len(vocabulary.added_ids)} added tokens"
            warnings.warn(message, RdkWarning, stacklevel=2)
    if size < len(keep):
        what = "stop and single-byte" if keep_bytes else "stop"
        hint = "; `rdk map --no-keep-bytes` needs fewer" if keep_bytes else ""
        raise RdkError(f"{size:,} ids cannot hold the {len(keep)} {what} tokens{hint}")
    return keep


def select(
    statistics: Statistics, vocabulary: Vocabulary, by: str, size: int, *, keep_bytes: bool = True
) -> list[int]:
    """A map with every stop token, every added token that the model writes, and no padding id."""
    values = scores(statistics, by)[: vocabulary.tokens]
    return top_ids(values, size, required_ids(vocabulary, size, keep_bytes=keep_bytes))


def size_to_cover(share: float, values: Tensor, mass: Tensor, keep: Collection[int] = ()) -> int:
    """The fewest ids, ranked by `values` after those in `keep`, that hold `share` of `mass`."""
    if not 0 < share <= 1:
        raise RdkError(f"coverage is a share above 0 and at most 1, such as 0.99, not {share}")
    if mass.min() < 0 or not mass.any():
        raise RdkError("coverage needs counts or probabilities: these scores are neither")
    first = values.clone().index_fill_(0, torch.tensor(list(keep), dtype=torch.long), math.inf)
    covered = mass[ranking(first)].cumsum(0)
    return max(int((covered < share * covered[-1] * (1 - 1e-12)).sum()) + 1, len(keep))


def warn_if_filled(values: Tensor, size: int, name: str = "map") -> None:
    if (seen := int(values.count_nonzero())) < size:
        warnings.warn(
            f"only {seen:,} distinct tokens were seen, so the {name} of {size:,} is filled with "
            f"the lowest unseen ids: {1 - seen / size:.0%} of it is filler",
            RdkWarning,
            stacklevel=3,
        )


def map_size(size: int | str | None, vocabulary: Vocabulary) -> int:
    """A bundle's map size. By default a quarter of the vocabulary, and at most 32,768."""
    if size is None:
        least = len(vocabulary.kept_ids())
        return max(min(vocabulary.tokens // 4, 32_768), least, 1)
    number = parse_size(size, vocabulary.tokens)
    required_ids(vocabulary, number)
    return number
