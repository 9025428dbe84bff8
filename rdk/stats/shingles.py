"""Telling whether a prompt was in the calibration text, without keeping that text."""

import torch
from torch import Tensor

_LENGTH = 8  # tokens
_KEPT = 1 << 19


def shingles(ids: Tensor) -> Tensor:
    """int32: a hash of each run of a few tokens."""
    if len(ids) < _LENGTH:
        return torch.empty(0, dtype=torch.int32)
    mixed = ids.new_zeros(len(ids) - _LENGTH + 1)
    for column in ids.unfold(0, _LENGTH, 1).T:
        mixed = (mixed + column + 1) * 0x2545F4914F6CDD1D
        mixed ^= mixed >> 29 & (1 << 35) - 1
    return (mixed >> 32).int()


def union(*parts: Tensor) -> Tensor:
    """Of a long text only the lowest hashes are kept, which is a fair sample of its runs."""
    distinct: Tensor = torch.cat([part.to(parts[-1].device) for part in parts]).unique()
    return distinct[:_KEPT].clone()


def occurs_in(ids: Tensor, known: Tensor) -> bool:
    """Whether most runs of `ids` are among the sorted hashes `known`."""
    own = shingles(ids)
    if len(known) == _KEPT:
        own = own[own <= known[-1]]
    if not len(own) or not len(known):
        return False
    found = known[torch.searchsorted(known, own).clamp(max=len(known) - 1)] == own
    return 2 * int(found.sum()) > len(own)
