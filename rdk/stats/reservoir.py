"""A random sample of bounded size, in a form that merges."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Reservoir:
    """Each row has a random key, and the `size` lowest are kept. A row spans several columns."""

    size: int
    columns: dict[str, Tensor] = field(default_factory=dict)  # "key", and whatever else

    def __len__(self) -> int:
        return len(self.columns.get("key", ()))

    def __getitem__(self, column: str) -> Tensor:
        return self.columns[column]

    def admits(self, keys: Tensor) -> Tensor:
        """Which of these rows could enter, so that the others need never be computed."""
        return keys < (self["key"].max() if len(self) >= self.size else torch.inf)

    def adding(self, **columns: Tensor) -> "Reservoir":
        if len(self):
            columns = {key: torch.cat([x, columns[key].to(x)]) for key, x in self.columns.items()}
        kept = columns["key"].argsort(stable=True)[: self.size]
        return Reservoir(self.size, {name: column[kept] for name, column in columns.items()})

    def __add__(self, other: "Reservoir") -> "Reservoir":
        return self.adding(**other.columns) if len(other) else self
