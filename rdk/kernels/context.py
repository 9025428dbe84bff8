"""The tokens that come before a draft: the prompt, the answer so far, and the draft's branch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.errors import RdkError

WINDOW = 8192  # how many tokens back a match can lie
LONGEST = 8  # a longer match counts as this long
MATCHES = 4  # distinct tokens proposed for a row
FLOOR = -10.0  # the lowest log-probability that a matched token starts from


class Matches(NamedTuple):
    """The tokens that followed the longest matches, and among equals the most recent."""

    ids: Tensor  # int64 [M, MATCHES], or -1
    # float32 [M, MATCHES, 3]: the log of the token's longest match; its share of the row's longest
    # matches; and the log of its share of all the row's matches.
    evidence: Tensor


class Boosted(NamedTuple):
    """A step's scored tokens, with the matched ones in columns of their own at the end."""

    logits: Tensor  # float32 [M, width + MATCHES]
    ids: Tensor  # int64, the same
    top: Tensor  # int64 [M]: the token with the highest logit


@dataclass(frozen=True)
class Context:
    """Of B requests. M rows belong to them in order, M / B to each.

    A request's token p is at tokens[slot, p % width]. A negative one matches nothing.
    """

    tokens: Tensor  # int32 [slots, width], with a power of two for the width
    lengths: Tensor  # int64 [slots]
    slots: Tensor  # [B]. An engine may pad its batch with -1
    branch: Tensor | None = None  # [M, depth]: what each row has drafted so far
    # int64 []: if only the device knows the draft's depth, how much of `branch` has been drafted.
    drafted: Tensor | None = None
    ends: Tensor | None = None  # int64 [B]: if given, it stands in for the requests' lengths
    # Whether a request's rows are one block's steps, each after the best tokens of those before it.
    is_block: bool = False

    @staticmethod
    def of(texts: Tensor, lengths: Tensor | None = None) -> "Context":
        """[B, T] tokens, of which the first `lengths` count."""
        count, width = texts.shape
        tokens = F.pad(texts.int(), (0, (1 << width.bit_length()) - width))
        slots = torch.arange(count, device=texts.device)
        return Context(tokens, torch.full_like(slots, width) if lengths is None else lengths, slots)

    @property
    def depth(self) -> Tensor | int:
        if self.drafted is not None:
            return self.drafted
        return 0 if self.branch is None else self.branch.shape[1]

    def rows_each(self, rows: int) -> int:
        each = rows // max(len(self.slots), 1)
        if each * len(self.slots) != rows or (self.branch is not None and len(self.branch) != rows):
            raise RdkError(f"{rows} states do not fit the context of {len(self.slots)} requests")
        return each


class History:
    """The latest tokens of each request in a server, by its slot. Nothing waits for the device."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self._vocab_size, slots = vocab_size, slots + 1  # the last is slot -1, and stays empty
        with torch.inference_mode(False):  # they are written under both modes
            # Twice the window, so that what lands past a request's end overwrites nothing in it.
            self.tokens = torch.zeros(slots, 2 * WINDOW, dtype=torch.int32, device=device)
            self.lengths = torch.zeros(slots, dtype=torch.long, device=device)
            # Each request's number. It is negative until the request's first token has come.
            self.requests = torch.zeros_like(self.lengths)

    def context(self, slots: Tensor, *draft: Any, **more: Any) -> Context:
        """The other arguments are those of `Context` after its slots."""
        return Context(self.tokens, self.lengths, slots, *draft, **more)

    def start(self, slot: int, tokens: Sequence[int], request: int = 0) -> None:
        """Forget the slot's last request. One with the number 0 is never sampled."""
        text = np.array(tokens[-WINDOW:], dtype=np.int64)
        text[(text < 0) | (text >= self._vocab_size)] = -1  # such as an image's placeholders
        pinned = self.tokens.is_cuda
        staged = torch.empty(len(text), dtype=torch.int32, device="cpu", pin_memory=pinned)
        staged.numpy()[:] = text
        self.tokens[slot, : len(text)].copy_(staged, non_blocking=True)
        self.lengths[slot].fill_(len(text))
        self.requests[slot].fill_(-request)

    def extend(self, slots: Tensor, tokens: Tensor, counts: Tensor) -> None:
        """By the first `counts` of each request's [B, n] tokens."""
        lengths, requests = self.lengths[slots], self.requests[slots]
        places = lengths[:, None] + torch.arange(tokens.shape[1], device=tokens.device)
        self.tokens[slots[:, None], places % self.tokens.shape[1]] = tokens.int()
        self.lengths[slots] = lengths + counts
        self.requests[slots] = requests.abs().where(counts > 0, requests)
