"""A uniform sample of bounded size from a stream of rows."""

import torch
from torch import Tensor


class Reservoir:
    """Gives each row a random key and keeps the `size` lowest. A row spans several tensors."""

    def __init__(self, size: int, seed: int = 0) -> None:
        self._size = size
        self._generator = torch.Generator().manual_seed(seed)
        self._chunks: list[tuple[Tensor, ...]] = []
        self._held = 0

    def add(self, *columns: Tensor) -> None:
        keys = torch.rand(len(columns[0]), generator=self._generator, dtype=torch.float64)
        self._chunks.append((keys, *(column.cpu() for column in columns)))
        self._held += len(keys)
        if self._held > 2 * self._size:
            self._trim()

    def sample(self) -> tuple[Tensor, ...]:
        """The columns of the rows kept, in the order that they came; nothing if none came."""
        self._trim()
        return self._chunks[0][1:] if self._chunks else ()

    def _trim(self) -> None:
        if self._chunks:
            columns = [torch.cat(parts) for parts in zip(*self._chunks, strict=True)]
            kept = columns[0].argsort()[: self._size].sort().values
            self._chunks = [tuple(column[kept] for column in columns)]
            self._held = len(kept)
