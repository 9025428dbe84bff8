"""Draft: grow a tree of guesses with the drafter and a head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rdk.decoding.context import Context
from rdk.decoding.tree import Tree, TreeShape, build_tree
from rdk.heads.base import Head
from rdk.logits import Sampling, draw
from rdk.models.drafter import Drafter


@dataclass(frozen=True)
class Draft:
    tree: Tree  # a batch of one
    sampled_from: Tensor | None  # [steps, V], for a chain that was sampled


class Drafting:
    """Like SGLang, it gives every drafter each token with the target's state before it, and so
    never the first token."""

    def __init__(
        self,
        drafter: Drafter,
        head: Head,
        shape: TreeShape,
        sampling: Sampling,
        generator: torch.Generator,
    ) -> None:
        self._drafter, self._head, self._shape = drafter, head, shape
        self._sampling, self._generator = sampling, generator
        self._context = Context(drafter.output.weight)

    def draft(self, ids: Tensor, features: Tensor) -> Draft:
        """Read the newly verified tokens [T] and the target's features before each, then guess."""
        context, topk, device = self._context, self._shape.topk, ids.device
        read = self._drafter.step(
            ids[None], features[None], *context.settling(len(ids)), context.cache
        )
        states = read[0, -1:]
        paths = torch.ones(1, device=device)  # the probability of each open path
        sees = torch.zeros(1, 0, dtype=torch.bool, device=device)
        scores: list[Tensor] = []
        tokens: list[Tensor] = []
        expanded: list[Tensor] = []
        sampled_from: list[Tensor] = []

        for step in range(self._shape.steps):
            probs, guesses = self._guess(states.hidden, sampled_from)
            earlier = sum(map(Tensor.numel, tokens))
            scores.append((paths[:, None] * probs.clamp(max=1)).view(1, -1))
            tokens.append(guesses.view(1, -1))
            if step + 1 < self._shape.steps:
                paths, best = scores[-1][0].topk(topk)
                expanded.append(earlier + best[None])
                parents = best // topk
                sees = torch.cat(
                    [sees[parents], torch.eye(topk, dtype=torch.bool, device=device)], 1
                )
                places = context.tentative(torch.full_like(best, step), sees)
                previous = states.features[None, parents]
                states = self._drafter.step(tokens[-1][:, best], previous, *places, context.cache)[
                    0
                ]

        context.keep([])
        length = ids.new_tensor([context.length])
        tree = build_tree(ids[-1:], length, scores, tokens, expanded, self._shape.tokens)
        return Draft(tree, torch.cat(sampled_from) if sampled_from else None)

    def _guess(self, hidden: Tensor, sampled_from: list[Tensor]) -> tuple[Tensor, Tensor]:
        """A sampled chain draws its tokens, and notes from what. All else takes the top k."""
        if self._sampling.greedy or self._shape.topk > 1:
            return self._head.topk(hidden, self._shape.topk)
        probs = self._sampling.draft_probs(self._head.probs(hidden))
        sampled_from.append(probs)
        ids = draw(probs, self._generator)[:, None]
        return probs.gather(1, ids), ids
