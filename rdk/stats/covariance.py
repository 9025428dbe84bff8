"""Which tokens the target finds likely together. Sparse: V × V would not fit."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

NEIGHBOURS = 32


@dataclass(frozen=True)
class Covariances:
    """Entries of the matrix, by row. A token that was never among the tops has only itself."""

    rows: Tensor  # int64 [E]
    columns: Tensor  # int64 [E]
    values: Tensor  # float64 [E]


def token_covariances(ids: Tensor, probs: Tensor, vocab_size: int) -> Covariances:
    """Each token's largest covariances, from the top tokens at a sample of positions: [N, m]."""
    count, width = ids.shape
    ids, probs = ids.long().flatten(), probs.double().flatten()
    mean = torch.zeros(vocab_size, dtype=torch.float64).index_add_(0, ids, probs) / count
    cells = torch.stack([torch.arange(count).repeat_interleave(width), ids])
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # sparse support is beta
        sparse = torch.sparse_coo_tensor(cells, probs, (count, vocab_size), check_invariants=False)
        products = torch.sparse.mm(sparse.T, sparse).coalesce()
    rows, columns = products.indices()
    values = products.values() / count - mean[rows] * mean[columns]

    order = values.argsort(descending=True, stable=True)
    order = order[rows[order].argsort(stable=True)]
    place = torch.arange(len(rows)) - torch.searchsorted(rows.contiguous(), rows.contiguous())
    kept = order[place < NEIGHBOURS]
    unseen = torch.ones(vocab_size, dtype=torch.bool).index_fill_(0, rows, False).nonzero()[:, 0]
    return Covariances(
        torch.cat([rows[kept], unseen]),
        torch.cat([columns[kept], unseen]),
        torch.cat([values[kept], values.new_zeros(len(unseen))]),
    )
