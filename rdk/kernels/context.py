"""The tokens that come before a draft: the prompt, the answer so far, and the draft's branch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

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


@dataclass(frozen=True)
class Context:
    """Of B requests. M rows belong to them in order, M / B to each.

    A request's token p is at tokens[slot, p % width]. A negative one matches nothing.
    """

    tokens: Tensor  # int32 [slots, width], with a power of two for the width
    lengths: Tensor  # int64 [slots]
    slots: Tensor  # [B]
    branch: Tensor | None = None  # int32 [M, depth]: what each row has drafted so far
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
    def depth(self) -> int:
        return 0 if self.branch is None else self.branch.shape[1]

    def rows_each(self, rows: int) -> int:
        each = rows // max(len(self.slots), 1)
        if each * len(self.slots) != rows or (self.branch is not None and len(self.branch) != rows):
            raise RdkError(f"{rows} states do not fit the context of {len(self.slots)} requests")
        return each


class History:
    """The latest tokens of each request in a server, by its slot. Nothing waits for the device."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        with torch.inference_mode(False):  # they are written under both modes
            # Twice the window, so that what lands past a request's end overwrites nothing in it.
            self._tokens = torch.zeros(slots, 2 * WINDOW, dtype=torch.int32, device=device)
            self._lengths = torch.zeros(slots, dtype=torch.long, device=device)

    def context(self, slots: Tensor, branch: Tensor | None = None) -> Context:
        return Context(self._tokens, self._lengths, slots, branch)

    def start(self, slot: int, tokens: Sequence[int]) -> None:
        """Forget the slot's last request. An image's placeholders lie outside the vocabulary."""
        text = torch.tensor(tokens[-WINDOW:], dtype=torch.long)
        text = text.where((text >= 0) & (text < self._vocab_size), -1).int()
        text = text.pin_memory() if self._tokens.is_cuda else text
        self._tokens[slot, : len(text)].copy_(text, non_blocking=True)
        self._lengths[slot].fill_(len(text))

    def extend(self, slots: Tensor, tokens: Tensor, counts: Tensor | int) -> None:
        """By the first `counts` of each request's [B, n] tokens."""
        lengths = self._lengths[slots]
        places = lengths[:, None] + torch.arange(tokens.shape[1], device=tokens.device)
        self._tokens[slots[:, None], places % self._tokens.shape[1]] = tokens.int()
        self._lengths[slots] = lengths + counts
