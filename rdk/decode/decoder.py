"""Commit: the loop that alternates drafting and verifying."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rdk.decode.block import BlockProposer
from rdk.decode.propose import TreeProposer
from rdk.decode.verify import Replay, Target
from rdk.drafters.drafter import BlockDrafter, Drafter, StepDrafter
from rdk.drafters.kinds import SMALL, TreeShape, kind_named
from rdk.drafters.pair import Pair, load_pair
from rdk.drafters.small import SmallDrafter
from rdk.errors import RdkError, RdkWarning
from rdk.heads.head import Head
from rdk.models.causal import CausalLM
from rdk.models.marks import marks_of
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource
from rdk.sampling import Sampling
from rdk.store.bundle import Bundle
from rdk.store.manifest import differ
from rdk.store.origin import Origin

_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


@dataclass(frozen=True)
class Step:
    tokens: list[int]
    accepted: int  # how many of them, from the first, were drafted


@dataclass(frozen=True)
class Decoder:
    """A pair of models, with how they draft and sample."""

    pair: Pair
    drafter: Drafter
    shape: TreeShape
    sampling: Sampling

    @staticmethod
    def load(
        bundle: Bundle,
        tree: TreeShape | str | None,
        sampling: Sampling | None,
        options: LoadOptions,
        trust_remote_code: bool = False,
    ) -> "Decoder":
        """The models that the bundle names, checked against it."""
        about, models = bundle.about, bundle.about.models
        tree = tree or about.serving.tree
        shape = TreeShape.parse(tree, models.algorithm or SMALL)
        if kind_named(models.algorithm).where is None:
            raise RdkError("only an engine can run an MTP layer: use `rdk bench --ablate`")
        source = ModelSource(models.target, trust_remote_code)
        Origin.of(about).check(bundle.path, f"{models.target} as it is now", source.vocabulary)
        pair = load_pair(source, models.draft, options)
        if models.algorithm != pair.kind:
            raise RdkError(f"{bundle.path} is for {models.algorithm} drafting, not {pair.kind}")
        if models.draft is None:
            message = f"{bundle.path} was built with no --draft, so the target drafts for itself"
            warnings.warn(message, RdkWarning, stacklevel=3)
        elif differ(about.draft_marks, marks_of(models.draft)):
            message = f"{models.draft} has changed since {bundle.path} was built: build it again"
            warnings.warn(message, RdkWarning, stacklevel=3)
        drafter = pair.drafter or SmallDrafter(None, pair.target)
        if isinstance(drafter, BlockDrafter):
            shape = drafter.shape = shape if tree else drafter.shape
        return Decoder(pair, drafter, shape, sampling or Sampling())

    @property
    def target(self) -> CausalLM:
        return self.pair.target

    @property
    def stop_ids(self) -> list[int]:
        return self.target.source.vocabulary.stop_ids

    @property
    def is_block(self) -> bool:
        return isinstance(self.drafter, BlockDrafter)

    @property
    def samples_drafts(self) -> bool:
        """A chain's are then verified by rejection sampling. A tree takes a head's top tokens."""
        return self.shape.topk == 1 and not self.sampling.greedy

    @property
    def passes(self) -> int:
        """Of the drafter in one cycle."""
        return 1 if self.is_block else self.shape.steps

    def decode(
        self, head: Head, prompt: Tensor, tokens: int, seed: int = 0, known: Replay | None = None
    ) -> Iterator[Step]:
        """The target's first token, and then a step for each cycle, up to `tokens` in all."""
        self.check_room(len(prompt), tokens)
        generator = torch.Generator().manual_seed(seed)
        proposer = self._proposer(head, generator)
        verifier = known or Target(self.target, self.sampling, generator)
        prompt = prompt.to(self.target.device)
        verified, unread = verifier.start(prompt), prompt.tolist()
        while True:
            new = verified.tokens[:tokens]
            stop = next((i + 1 for i, token in enumerate(new) if token in self.stop_ids), None)
            new = new[:stop]
            yield Step(new, min(len(verified.tokens) - 1, len(new)))
            if stop or not (tokens := tokens - len(new)):
                return
            draft = proposer.propose(prompt.new_tensor(unread + new), verified.features)
            verified, unread = verifier.verify(draft), []

    def _proposer(self, head: Head, generator: torch.Generator) -> BlockProposer | TreeProposer:
        if isinstance(self.drafter, BlockDrafter):
            return BlockProposer(self.drafter, head, self.sampling, generator)
        assert isinstance(self.drafter, StepDrafter)
        return TreeProposer(self.drafter, head, self.shape, self.sampling, generator)

    def room(self, *, verifying: bool = True) -> int:
        """The most tokens that a prompt and its answer can have."""
        models = [self.target, self.drafter.lm or self.target]
        if not verifying:
            return min(lm.context for lm in models)
        return min(map(_full_attention_length, models)) - self.shape.steps

    def check_room(self, prompt: int, new: int, *, verifying: bool = True) -> None:
        if min(prompt, new) < 1:
            raise RdkError("decoding needs a prompt, and room for at least one new token")
        if prompt + new > (room := self.room(verifying=verifying)):
            raise RdkError(f"the prompt and {new:,} new tokens exceed the context of {room:,}")


def _full_attention_length(lm: CausalLM) -> int:
    """The tree's mask replaces the model's own, so it must not reach past a sliding window."""
    kinds = set(getattr(lm.config, "layer_types", None) or ["sliding_attention"])
    if others := kinds - {"full_attention", *_WINDOWS}:
        raise RdkError(
            f"RDK's decoder cannot verify drafts through the {min(others)} of {lm.name}: "
            "`rdk bench` measures accept length in an engine"
        )
    windows = [getattr(lm.config, _WINDOWS[kind], None) for kind in kinds & _WINDOWS.keys()]
    return min(length for length in [lm.context, *windows] if length)
