"""The full head that a drafter comes with. Every RDK head is made from one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.batching import CHUNK as CHUNK
from rdk.errors import RdkError
from rdk.kernels.choice import times
from rdk.logit_transform import LogitTransform
from rdk.quantised import Quantised, Weight


@dataclass(frozen=True)
class Shard:
    """Under tensor parallelism, a rank holds some neighbouring rows."""

    start: int
    total: int  # the rows of all ranks
    gather: Callable[[Tensor], Tensor]  # joins the ranks' tensors, of one shape, on the last axis

    def widest(self, width: int, device: torch.device) -> int:
        return int(self.gather(torch.full((1, 1), float(width), device=device)).max())


@dataclass(frozen=True)
class OutputLayer:
    weight: Weight  # [rows, d], the drafter's own: never changed
    vocab_size: int
    token_ids: Tensor | None = None  # of each row, if row i is not token i, as in EAGLE-3
    transform: LogitTransform = field(default_factory=LogitTransform)
    shard: Shard | None = None
    target: "OutputLayer | None" = None  # the target's head, where this one lacks some tokens

    def __post_init__(self) -> None:
        shape, dtype = list(self.weight.shape), self.weight.dtype
        if len(shape) != 2:
            raise RdkError(f"a head's weight is a V × d matrix, not of shape {shape}")
        if not dtype.is_floating_point or dtype.itemsize < 2:
            raise RdkError(f"a weight in {dtype} needs its scales: give it unquantised")

    @staticmethod
    def of(weight: "Weight | OutputLayer") -> "OutputLayer":
        if isinstance(weight, OutputLayer):
            return weight
        if isinstance(weight, Quantised):
            return OutputLayer(weight, len(weight))
        return OutputLayer(weight.detach(), len(weight) if weight.ndim else 0)

    def __len__(self) -> int:
        """The rows on this rank."""
        return len(self.weight)

    @property
    def dim(self) -> int:
        return self.weight.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        """Of the states that it takes."""
        return self.weight.dtype

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def row_bytes(self) -> int:
        """As it would be served: at 16 bits at most, even where the CPU holds more."""
        return self.weight.row_bytes if isinstance(self.weight, Quantised) else 2 * self.dim

    @property
    def held(self) -> Tensor:
        """Which of all ranks' rows are on this one."""
        return torch.arange(len(self.weight), device="cpu") + (
            self.shard.start if self.shard else 0
        )

    @property
    def tokens(self) -> Tensor:
        """Of the rows on this rank."""
        return self.held if self.token_ids is None else self.token_ids[self.held]

    @property
    def foreign(self) -> Tensor:
        """bool [V]: the tokens that the drafter has no row for."""
        lacking = torch.full([self.vocab_size], self.token_ids is not None, device="cpu")
        return lacking if self.token_ids is None else lacking.index_fill_(0, self.token_ids, False)

    def rows(self, rows: Tensor) -> Tensor:
        return self.weight[rows.to(self.device)]

    def stored_rows(self, rows: Tensor) -> Weight:
        """As `rows`, but quantised ones stay so."""
        return _each_part(self.weight, lambda part: part[rows.to(self.device)])

    def rows_anywhere(self, rows: Tensor) -> Tensor:
        """In float32, by their place among the rows of all ranks, each of which must call this."""
        if (shard := self.shard) is None:
            return self.rows(rows).float()
        own = (rows - shard.start).to(self.device)
        here = (own >= 0) & (own < len(self.weight))
        parts = shard.gather(self.rows(own * here) * here[:, None])
        return parts.view(len(rows), -1, self.dim).sum(1).float()

    def chunks(self) -> Iterator[Tensor]:
        """All rows in order, in float32, without ever holding a copy of the whole."""
        return (chunk.float() for chunk in self.weight.split(CHUNK))

    def logits(self, hidden: Tensor) -> Tensor:
        """[M, d] to float32 [M, rows]."""
        return self.transform(times(hidden, self.weight)).float()

    def whole(self) -> "OutputLayer":
        """With the rows of every rank, each of which must call this."""
        if (shard := self.shard) is None:
            return self
        padding = shard.widest(len(self), self.device) - len(self)

        def joined(part: Tensor) -> Tensor:
            return (
                shard.gather(F.pad(part.T, (0, padding)).contiguous()).T[: shard.total].contiguous()
            )

        return replace(self, weight=_each_part(self.weight, joined), shard=None)

    def map(self, move: Callable[[Tensor], Tensor]) -> "OutputLayer":
        """With every tensor that is on the device moved so."""
        target = None if self.target is None else self.target.map(move)
        return replace(self, weight=_each_part(self.weight, move), target=target)

    def to(self, device: torch.device | str) -> "OutputLayer":
        return self.map(lambda tensor: tensor.to(device))


def _each_part(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    return weight.map(change) if isinstance(weight, Quantised) else change(weight)


def row_ids(d2t: Tensor | None, rows: int, vocab_size: int, name: str) -> Tensor | None:
    """The target's id for each row of a head, or None if row i is id i."""
    if d2t is None:
        if rows != vocab_size:
            raise RdkError(
                f"{name} has a head of {rows:,} rows for a vocabulary of {vocab_size:,}, and no "
                "d2t to say which tokens they are"
            )
        return None
    ids = d2t.cpu().long() + torch.arange(len(d2t))
    if len(ids) != rows or len(ids.unique()) != rows or ids.min() < 0 or ids.max() >= vocab_size:
        raise RdkError(f"the d2t of {name} lacks {rows:,} distinct ids below {vocab_size:,}")
    return None if torch.equal(ids, torch.arange(vocab_size)) else ids
