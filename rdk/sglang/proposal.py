"""Handing a head's top-k to SGLang in place of V logits.

SGLang's draft workers take softmax and top-k of the logits inline, in several places. Over a large
vocabulary that costs more than the whole sketch head. So the head returns a `Proposal`, and the
few functions that a worker applies to logits learn to unpack one. It is no tensor: any other
use of it fails loudly, and can never pass off a column number as a token id.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rdk.serving.hooks import around


@dataclass(frozen=True)
class Proposal:
    probs: Tensor  # float32 [rows, k]
    ids: Tensor  # int64 [rows, k], in the target's vocabulary
    vocab_size: int

    @property
    def shape(self) -> tuple[int, int]:
        """That of the logits which it stands for."""
        return len(self.ids), self.vocab_size

    def numel(self) -> int:
        return self.ids.numel()

    def __getitem__(self, rows: slice | Tensor) -> "Proposal":
        """Laid out like `top`'s copies: other strides would have torch compile during a capture."""
        return Proposal(self.probs[rows].contiguous(), self.ids[rows].contiguous(), self.vocab_size)

    def top(self, *ignored: Any, **options: Any) -> tuple[Tensor, Tensor]:
        """Copies: these may be a CUDA graph's outputs, which its next replay overwrites."""
        if self.ids.is_cuda and torch.cuda.is_current_stream_capturing():
            return self.probs, self.ids
        return self.probs.clone(), self.ids.clone()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.argmax and kwargs == {"dim": -1, "keepdim": True}:
            return args[0].ids[:, :1].clone()
        if function is torch.softmax and kwargs == {"dim": -1}:
            return args[0]
        return NotImplemented


def _chain_step(
    proposal: Proposal, positions: Tensor, drafts: Tensor | None = None, column: int = 0
) -> tuple[Tensor, Tensor]:
    """The GPU's fused step for top-k 1, which also advances positions and notes the token."""
    positions.add_(1)
    if drafts is not None:
        drafts[:, column] = proposal.ids[:, 0]
    return proposal.probs, proposal.ids


DEBUGGING = ("maybe_detect_nan", "maybe_detect_inf")  # they look at logits, and there are none
UNPACKERS: dict[str, Callable[..., Any]] = {
    "renorm_draft_probs": lambda proposal, *_: proposal,
    "fast_topk": Proposal.top,
    "draft_topk1_argmax_only": Proposal.top,
    "draft_topk1_postprocess": _chain_step,
    **dict.fromkeys(DEBUGGING, lambda *_: None),
}


def accept_in(module: ModuleType, *names: str) -> None:
    """Have these of the `UNPACKERS`, as that module imported them, take a proposal too."""
    for name in names:
        around(module, name, partial(_either, UNPACKERS[name]))


def _either(unpack: Any, original: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
    return (unpack if isinstance(first, Proposal) else original)(first, *args, **kwargs)
