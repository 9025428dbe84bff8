"""Draft: a whole chain of guesses from one pass of a block drafter."""

from dataclasses import replace

import torch
from torch import Tensor
from transformers import DynamicCache

from rdk.decode.propose import Draft
from rdk.decode.tree import build_chain
from rdk.drafters.drafter import BlockDrafter
from rdk.heads.head import Head
from rdk.kernels.context import WINDOW, Context
from rdk.sampling import Sampling, draw


class BlockProposer:
    def __init__(
        self, drafter: BlockDrafter, head: Head, sampling: Sampling, generator: torch.Generator
    ) -> None:
        self._drafter, self._head = drafter, head
        self._sampling, self._generator = sampling, generator
        self._cache = DynamicCache()
        self._text = torch.empty(0, dtype=torch.long, device=drafter.output.device)

    def propose(self, tokens: Tensor, features: Tensor) -> Draft:
        """Read the newly verified tokens, and the target's features up to the last but one."""
        self._drafter.remember(features, self._cache)
        anchor, start = tokens[-1:], tokens.new_tensor([self._cache.get_seq_length()])
        (hidden,) = self._drafter.blocks(anchor, start, self._cache)
        self._text = torch.cat([self._text, tokens])[-WINDOW:]
        head = self._head.given(replace(Context.of(self._text[None]), is_block=True))
        if self._sampling.greedy:
            return Draft(build_chain(anchor, start, head.argmax(hidden)[None]), None)
        # No step's distribution depends on what was drawn before it, so all are drawn at once.
        probs = self._sampling.draft_probs(head.probs(hidden))
        return Draft(build_chain(anchor, start, draw(probs, self._generator)[None]), probs)
