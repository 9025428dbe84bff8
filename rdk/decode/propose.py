"""Draft: grow a tree of guesses with the drafter and a head."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rdk.decode.kv_cache import KVCache
from rdk.decode.tree import Tree, build_tree
from rdk.drafters.drafter import StepDrafter
from rdk.drafters.kinds import TreeShape
from rdk.heads.head import Head, guesses
from rdk.kernels.context import WINDOW, Context
from rdk.kernels.reference import grow
from rdk.sampling import Sampling, draw


@dataclass(frozen=True)
class Draft:
    tree: Tree  # a batch of one
    sampled_from: Tensor | None  # [steps, V], for a chain that was sampled


class TreeProposer:
    """Like SGLang, it gives every drafter each token with the target's state before it, and so
    never the first token."""

    def __init__(
        self,
        drafter: StepDrafter,
        head: Head,
        shape: TreeShape,
        sampling: Sampling,
        generator: torch.Generator,
    ) -> None:
        self._drafter, self._head, self._shape = drafter, head, shape
        self._sampling, self._generator = sampling, generator
        self._kv = KVCache(drafter.output.dtype, drafter.output.device)
        self._text = torch.empty(0, dtype=torch.long, device=drafter.output.device)

    def propose(self, tokens: Tensor, features: Tensor) -> Draft:
        """Read the newly verified tokens, and the target's features before each but a first."""
        kv, topk, device = self._kv, self._shape.topk, tokens.device
        ids = tokens[-len(features) :]
        read = self._drafter.step(ids[None], features[None], *kv.append(len(ids)), kv.cache)
        states, itself = read[0, -1:], torch.eye(topk, dtype=torch.bool, device=device)
        self._text = torch.cat([self._text, tokens])[-WINDOW:]
        context = Context.of(self._text[None])
        paths = torch.ones(1, device=device)  # the probability of each open path
        sees = torch.zeros(1, 0, dtype=torch.bool, device=device)
        scores: list[Tensor] = []
        guessed: list[Tensor] = []
        expanded: list[Tensor] = []
        sampled_from: list[Tensor] = []

        for step in range(self._shape.steps):
            probs, new = self._guess(self._head.given(context), states.hidden, sampled_from)
            earlier = sum(map(Tensor.numel, guessed))
            scores.append((paths[:, None] * probs.clamp(max=1)).view(1, -1))
            guessed.append(new.view(1, -1))
            if step + 1 < self._shape.steps:
                paths, best = scores[-1][0].topk(topk)
                expanded.append(earlier + best[None])
                parents = best // topk
                branch = grow(context.branch, guessed[-1][0, best], best[None])
                context = replace(context, branch=branch)
                sees = torch.cat([sees[parents], itself], 1)
                places = kv.speculate(torch.full_like(best, step), sees)
                previous = states.features[None, parents]
                grown = self._drafter.step(guessed[-1][:, best], previous, *places, kv.cache)
                states = grown[0]

        kv.commit([])
        length = ids.new_tensor([kv.length])
        tree = build_tree(ids[-1:], length, scores, guessed, expanded, self._shape.tokens)
        return Draft(tree, torch.cat(sampled_from) if sampled_from else None)

    def _guess(
        self, head: Head, hidden: Tensor, sampled_from: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """A sampled chain draws its tokens, and notes from what. All else takes the top k."""
        if self._sampling.greedy or self._shape.topk > 1:
            return guesses(head, hidden, self._shape.topk)
        probs = self._sampling.draft_probs(head.probs(hidden))
        sampled_from.append(probs)
        ids = draw(probs, self._generator)[:, None]
        return probs.gather(1, ids), ids
