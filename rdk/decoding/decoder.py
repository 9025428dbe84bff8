"""Commit: the loop that alternates drafting and verifying."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rdk.decoding.drafting import Drafting
from rdk.decoding.tree import TreeShape
from rdk.decoding.verifying import Target, Verifier
from rdk.errors import RdkError
from rdk.heads.base import Head
from rdk.logits import Sampling
from rdk.models.causal import CausalLM
from rdk.models.drafter import Drafter, SmallDrafter


@dataclass(frozen=True)
class Step:
    tokens: list[int]
    accepted: int  # how many of them, from the first, were drafted


@dataclass(frozen=True)
class Decoder:
    target: CausalLM
    drafter: Drafter
    shape: TreeShape
    sampling: Sampling
    stop_ids: Collection[int]

    def decode(
        self,
        head: Head,
        prompt: Tensor,
        max_new_tokens: int,
        seed: int = 0,
        verifier: Verifier | None = None,
    ) -> Iterator[Step]:
        """The target's first token, and then a step for each cycle."""
        self.check_room(len(prompt), max_new_tokens)
        generator = torch.Generator().manual_seed(seed)
        verifier = verifier or Target(self.target, self.sampling, generator)
        drafting = Drafting(self.drafter, head, self.shape, self.sampling, generator)
        prompt = prompt.to(self.target.device)
        verified, unread = verifier.start(prompt), prompt[1:].tolist()
        while True:
            tokens = verified.tokens[:max_new_tokens]
            stop = next((i + 1 for i, token in enumerate(tokens) if token in self.stop_ids), None)
            tokens = tokens[:stop]
            yield Step(tokens, min(len(verified.tokens) - 1, len(tokens)))
            max_new_tokens -= len(tokens)
            if stop or not max_new_tokens:
                return
            draft = drafting.draft(prompt.new_tensor(unread + tokens), verified.features)
            verified, unread = verifier.verify(draft), []

    def room(self, *, verifying: bool = True) -> int:
        """The most tokens that a prompt and its answer can have."""
        models = [
            self.target,
            *([self.drafter.lm] if isinstance(self.drafter, SmallDrafter) else []),
        ]
        if not verifying:
            return min(lm.context for lm in models)
        return min(map(_full_attention_length, models)) - self.shape.steps

    def check_room(self, prompt: int, new: int, *, verifying: bool = True) -> None:
        if min(prompt, new) < 1:
            raise RdkError("decoding needs a prompt, and room for at least one new token")
        if prompt + new > (room := self.room(verifying=verifying)):
            raise RdkError(
                f"the prompt and {new:,} new tokens exceed the {room:,} that the models attend to"
            )


def _full_attention_length(lm: CausalLM) -> int:
    """The tree's mask replaces the model's own, so it must not reach past a sliding window."""
    kinds = set(getattr(lm.config, "layer_types", None) or ["sliding_attention"])
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise RdkError(f"RDK's decoder cannot verify a tree through the {min(others)} of {lm.name}")
    window = getattr(lm.config, "sliding_window", None) if "sliding_attention" in kinds else None
    return min(lm.context, window or lm.context)
