"""Loading maps and probabilities from any tool, refusing what an engine would misread."""

from pathlib import Path

from torch import Tensor

from rdk.errors import RdkError
from rdk.files import load_vector


def load_map(path: Path, vocab_size: int) -> Tensor:
    """int64 [K]: distinct ids of the target."""
    ids = load_vector(path)
    if not holds_integers(ids):
        raise RdkError(f"{path} holds {ids.dtype} values, but a token map holds integer ids")
    ids = ids.long()
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise RdkError(f"{path} has id {outside[0]}, outside a vocabulary of {vocab_size:,}")
    distinct, times = ids.unique(return_counts=True)
    if len(distinct) < len(ids):
        raise RdkError(f"{path} repeats id {distinct[times > 1][0]}")
    return ids


def load_probs(path: Path, vocab_size: int) -> Tensor:
    """float32 [V], summing to 1."""
    probs = load_vector(path)
    if not probs.is_floating_point():
        raise RdkError(f"{path} holds {probs.dtype} values, but probabilities are floats")
    if len(probs) != vocab_size:
        raise RdkError(f"{path} has {len(probs):,} entries for a vocabulary of {vocab_size:,}")
    if probs.min() < 0:
        raise RdkError(f"{path} holds negative values, so it is not a distribution")
    if abs((total := float(probs.double().sum())) - 1) > 0.02:
        raise RdkError(f"{path} sums to {total:.4g}, not 1, so it is not a distribution")
    return probs.float() / total


def holds_integers(values: Tensor) -> bool:
    return not (values.is_floating_point() or values.is_complex() or str(values.dtype) == "torch.bool")
