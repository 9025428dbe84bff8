"""Checking a user's head, whose figures would mean nothing if it gave no distribution."""

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.heads.head import Head
from rdk.heads.remapped import Remapped

_SLACK = 0.02  # a softmax in 16 bits sums to within this of 1


def check_head(head: Head, hidden: Tensor | None = None) -> None:
    """On these [M, d] states, or on a few random ones. RDK's own heads pass unchecked."""
    head = head.inner if isinstance(head, Remapped) else head
    if type(head).__module__.startswith("rdk."):
        return
    if hidden is None:
        hidden = torch.randn(3, head.dim, generator=torch.Generator().manual_seed(0))
    hidden = hidden.to(head.output.device, head.output.dtype)
    if fault := _fault(head.distribution(hidden), [len(hidden), head.vocab_size]):
        raise RdkError(
            f"the head {type(head).__name__} returns no distribution: {fault}. For M states, "
            f"`distribution` must give [M, {head.vocab_size}] probabilities, such as a softmax"
        )


def _fault(probs: object, shape: list[int]) -> str | None:
    if not isinstance(probs, Tensor):
        return f"it gave {'None' if probs is None else f'a {type(probs).__name__}'}"
    if list(probs.shape) != shape or not probs.is_floating_point():
        return f"it gave {probs.dtype} {list(probs.shape)} for {shape[0]} states"
    if not probs.isfinite().all():
        return "it gave NaN or infinity"
    if probs.min() < 0:
        return f"it gave values as low as {float(probs.min()):.3g}, as logits would be"
    sums = probs.sum(1, dtype=torch.float32)
    worst = float(sums[(sums - 1).abs().argmax()])
    return f"a row sums to {worst:.3g}" if abs(worst - 1) > _SLACK else None
