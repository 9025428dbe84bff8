"""Verify: the target decides which guesses stand. No draft can change what it outputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rdk.decode.kv_cache import KVCache
from rdk.decode.propose import Draft
from rdk.decode.tree import Tree
from rdk.models.causal import CausalLM
from rdk.sampling import Sampling, draw


class Verified(NamedTuple):
    tokens: list[int]  # the accepted guesses, then one token of the target's own
    features: Tensor  # the target's, at each token that it read to get there


class Target:
    def __init__(self, lm: CausalLM, sampling: Sampling, generator: torch.Generator) -> None:
        self._lm, self._sampling, self._generator = lm, sampling, generator
        self._kv = KVCache(lm.model.dtype, lm.device)

    def start(self, prompt: Tensor) -> Verified:
        kv = self._kv
        states = self._lm.read(prompt[None], *kv.append(len(prompt)), kv.cache)[0]
        return Verified([self._pick(states.hidden[-1])], states.features)

    def verify(self, draft: Draft) -> Verified:
        kv, tree = self._kv, draft.tree
        places = kv.speculate(tree.positions[0] - kv.length, tree.mask[0])
        states = self._lm.read(tree.tokens, *places, kv.cache)[0]
        if draft.sampled_from is None:
            path, tokens = follow(tree, lambda node, depth: self._pick(states.hidden[node]))
        else:
            wanted = self._sampling.target_probs(self._lm.logits(states.hidden))
            guesses = tree.tokens[0, 1:].tolist()
            tokens = reject(guesses, draft.sampled_from, wanted, self._generator)
            path = list(range(len(tokens)))
        kv.commit(path)
        return Verified(tokens, states.features[path])

    def _pick(self, hidden: Tensor) -> int:
        return int(self._sampling.draw(self._lm.logits(hidden[None]), self._generator))


class Replay:
    """A target whose greedy answer is known already: the same verdicts, with no forward pass."""

    def __init__(self, answer: list[int], features: Tensor) -> None:
        self._answer, self._features = answer, features

    def start(self, prompt: Tensor) -> Verified:
        return self._advance(self._answer[:1], len(prompt))

    def verify(self, draft: Draft) -> Verified:
        ahead = [*self._answer, -1]  # past the answer's end, nothing is accepted
        tokens = follow(draft.tree, lambda node, depth: ahead[depth])[1][: len(self._answer)]
        return self._advance(tokens, len(tokens))

    def _advance(self, tokens: list[int], read: int) -> Verified:
        features, self._features = self._features[:read], self._features[read:]
        self._answer = self._answer[len(tokens) :]
        return Verified(tokens, features)


def follow(tree: Tree, pick: Callable[[int, int], int]) -> tuple[list[int], list[int]]:
    """Let the target pick its own token at each node, for as long as a child guessed it.

    Returns the nodes visited and the tokens picked.
    """
    guesses, child, sibling = torch.cat([tree.tokens, tree.next_token, tree.next_sibling]).tolist()
    path: list[int] = []
    tokens: list[int] = []
    node = 0
    while node >= 0:
        tokens.append(pick(node, len(path)))
        path.append(node)
        node = child[node]
        while node >= 0 and guesses[node] != tokens[-1]:
            node = sibling[node]
    return path, tokens


def reject(guesses: list[int], q: Tensor, p: Tensor, generator: torch.Generator) -> list[int]:
    """Speculative sampling (arXiv 2211.17192) of a chain drawn from q [S, V], to p [S + 1, V]."""
    for step, guess in enumerate(guesses):
        if float(torch.rand((), generator=generator)) * q[step, guess] >= p[step, guess]:
            excess = (p[step] - q[step]).clamp(min=0)
            mass = excess if excess.any() else p[step]  # none is left only through rounding
            return [*guesses[:step], int(draw(mass[None], generator))]
    return [*guesses, int(draw(p[-1:], generator))]
