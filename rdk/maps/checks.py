"""Loading maps and probabilities, refusing what an engine would misread."""

from pathlib import Path

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.tensor_files import load_vector


def load_map(path: Path, vocab_size: int) -> Tensor:
    """int64 [K], from a file in SGLang's format."""
    return checked_ids(load_vector(path), vocab_size, path)


def checked_ids(ids: Tensor, vocab_size: int | None, owner: object) -> Tensor:
    """int64 [K]: distinct ids of the target."""
    ids = integers(ids, owner)
    if ids.min() < 0:
        raise RdkError(f"{owner} has the negative id {ids.min()}")
    if vocab_size is not None and ids.max() >= vocab_size:
        raise RdkError(
            f"{owner} has id {ids.max()}, out of range for a vocabulary of {vocab_size:,}"
        )
    distinct, times = ids.unique(return_counts=True)
    if len(distinct) < len(ids):
        raise RdkError(f"{owner} repeats id {distinct[times > 1][0]}")
    return ids


def integers(values: Tensor, owner: object) -> Tensor:
    if not values.numel():
        raise RdkError(f"{owner} is empty")
    if values.ndim != 1:
        raise RdkError(f"{owner} has the shape {list(values.shape)}, but a token map is flat")
    if not holds_integers(values):
        raise RdkError(f"{owner} has the dtype {values.dtype}, but a token map holds integer ids")
    return values.long()


def holds_integers(values: Tensor) -> bool:
    return not (values.is_floating_point() or values.is_complex() or values.dtype == torch.bool)


def load_probs(path: Path, vocab_size: int) -> Tensor:
    """float32 [V], summing to 1."""
    probs = load_vector(path)
    if not probs.is_floating_point():
        raise RdkError(f"{path} has the dtype {probs.dtype}, but probabilities are floats")
    if len(probs) != vocab_size:
        raise RdkError(
            f"{path} has the length {len(probs):,}, but the model's vocab_size is {vocab_size:,}"
        )
    if probs.min() < 0:
        raise RdkError(f"{path} holds negative values, so it is not a distribution")
    if abs((total := float(probs.double().sum())) - 1) > 0.02:
        raise RdkError(f"{path} sums to {total:.4g}, not 1, so it is not a distribution")
    return probs.float() / total
