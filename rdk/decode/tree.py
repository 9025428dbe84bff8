"""EAGLE-2's dynamic draft tree (arXiv 2406.16858), batched. A chain is a tree with top-k 1."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tree:
    """B trees of N nodes. Node 0 is the last verified token, and parents precede their children."""

    tokens: Tensor  # [B, N]
    positions: Tensor  # [B, N], in the sequence
    mask: Tensor  # bool [B, N, N]: a node sees itself and its ancestors, besides the context
    next_token: Tensor  # [B, N]: its first child, or -1
    next_sibling: Tensor  # [B, N], or -1


def build_tree(
    roots: Tensor,
    lengths: Tensor,
    scores: Sequence[Tensor],
    tokens: Sequence[Tensor],
    expanded: Sequence[Tensor],
    size: int,
) -> Tree:
    """Keep the `size` - 1 likeliest candidates under `roots` [B], which follow `lengths` tokens.

    For each step: the candidates' `scores` (path probabilities) and `tokens`, [B, k] and then
    [B, k²]. For each step after the first: the k candidates that it `expanded`, [B, k], as indices
    into all steps' candidates.
    """
    batch, topk, device = len(roots), tokens[0].shape[1], roots.device
    # No child outscores its parent, so a stable sort keeps every kept node's ancestors.
    order = torch.cat([step.flatten(1) for step in scores], 1).argsort(descending=True, stable=True)
    kept = order[:, : size - 1].sort().values
    every_parent = torch.cat([roots.new_full((batch, 1), -1), *expanded], 1)
    parent_candidates = every_parent.gather(1, kept // topk)
    parents = torch.searchsorted(kept, parent_candidates, right=True)  # as nodes: -1 becomes 0

    nodes = torch.arange(size, device=device)
    is_child = torch.zeros(batch, size, size, dtype=torch.bool, device=device)  # [B, child, parent]
    is_child[:, 1:] = parents[..., None] == nodes
    mask = torch.eye(size, dtype=torch.bool, device=device).repeat(batch, 1, 1)
    for _ in scores:
        mask[:, 1:] |= mask.take_along_dim(parents[..., None], 1)
    later_sibling = (is_child.float() @ is_child.float().mT).bool() & (nodes[:, None] < nodes)
    return Tree(
        tokens=torch.cat([roots[:, None], torch.cat(list(tokens), 1).gather(1, kept)], 1),
        positions=lengths[:, None] + mask.sum(2) - 1,
        mask=mask,
        next_token=_first(is_child.mT),
        next_sibling=_first(later_sibling),
    )


def build_chain(roots: Tensor, lengths: Tensor, tokens: Tensor) -> Tree:
    """[B, S] tokens in a row under `roots` [B], which follow `lengths` tokens."""
    tokens = torch.cat([roots[:, None], tokens], 1)
    nodes = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    return Tree(
        tokens=tokens,
        positions=lengths[:, None] + nodes,
        mask=nodes[:, :, None] >= nodes[:, None],
        next_token=(nodes + 1).where(nodes < tokens.shape[1] - 1, -1),
        next_sibling=torch.full_like(tokens, -1),
    )


def _first(flags: Tensor) -> Tensor:
    return flags.int().argmax(-1).where(flags.any(-1), -1)
