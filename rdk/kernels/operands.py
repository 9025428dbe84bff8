"""A fitted sketch, and the order in which the kernels read it."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.kernels import RANK_STEP, rank_step
from rdk.quantised import Weight

PICKS = 4  # candidates from each slice
MAX_CANDIDATES = 256
MAX_TILE = 256  # tokens; the scan's tiles divide this
# The most that `finish` gives. At 1, a tree's node would tie with its parent, and could outlive it.
SURE = 1 - 2.0**-20
EXCLUDED = -(2.0**120)  # the bias of hot and padding tokens: finite, so that it can carry a tag
# Of `reference.bars`, in units of the sketch's error. They were chosen on the tuning prompts.
SOFTNESS, HOT_LEAD, DEPTH = 1.25, 2.5, 8.5


@dataclass(frozen=True)
class Sketch:
    """Token t's logit, up to a constant, is about scale[t] * (levels[t] @ z) + bias[t].

    z = round(gain * projection @ h - offset), held to int8, for the state h scaled to `length`,
    which changes no ranking. The levels are -3, -1, 1 and 3.
    """

    projection: Tensor  # bfloat16 [r, d], within [-1, 1] so that float16 can hold it too
    gain: Tensor  # float32 []
    offset: Tensor  # float32 [r]
    codes: Tensor  # int8 [V, r / 4], see `pack`
    scale: Tensor  # bfloat16 [V]
    bias: Tensor  # bfloat16 [V]
    length: Tensor  # float32 []. With 0, a state is taken as it comes.
    # The constant by which an estimate lies below the logit is centre @ h + level.
    centre: Tensor  # float32 [d]
    level: Tensor  # float32 []
    error: Tensor  # float32 []: an estimate's usual error. With 0, no candidate is ever skipped.


def pack(levels: Tensor) -> Tensor:
    """[V, r] levels to [V, r / 4] bytes. From the top, byte j holds columns j, j + r / 4, ..."""
    fields = (levels.to(torch.int8) >> 1 & 3).chunk(4, 1)
    return fields[0] << 6 | fields[1] << 4 | fields[2] << 2 | fields[3]


def unpack(codes: Tensor) -> Tensor:
    return torch.cat([(codes << shift >> 5) | 1 for shift in (0, 2, 4, 6)], 1)


@dataclass(frozen=True)
class Restored:
    """Rows that follow the drafter's own. Token t's logit is [W[t], 1] @ bridge @ h + offset."""

    weight: Weight  # [V, d'], the target's W
    start: int  # the token of its first row
    bridge: Tensor  # [d' + 1, d]
    offset: Tensor  # float32 []


@dataclass(frozen=True)
class Operands:
    """A sketch on the weight's device, its rows ordered as [slice, group in slice, lane].

    At [s, j, lane] is row lane * groups + j * slices + s. Neighbouring rows, which are often
    likely together, thus never compete within a group or a slice.

    The sketch's codes are [tile, block, row in tile, byte], so that each load of the scan is one
    run of memory. Its projection is [z's rows, in the order of `levels`; bridge; hot rows].

    It may have room for a higher rank, so that fits of either rank can share one CUDA graph.
    z is zero in the columns past `used`, and the kernels do not read them.
    """

    weight: Weight  # [V, d], the engine's own
    restored: Restored | None
    tokens: Tensor  # int64: of each row
    sketch: Sketch
    hot: Tensor  # int64 [H], tokens
    used: Tensor  # int32 []: the sketch's own rank
    lifted: int  # the rows of the bridge, with their padding
    slices: int
    groups: int
    lanes: int
    reach: int  # how many distinct tokens a step scores

    @property
    def width(self) -> int:
        return len(self.hot) + self.slices * PICKS

    @property
    def rank(self) -> int:
        """That there is room for."""
        return len(self.sketch.offset)

    @property
    def weights(self) -> list[Weight]:
        return [self.weight, *([self.restored.weight] if self.restored else [])]

    def levels(self) -> Tensor:
        """int8 [rows, r]."""
        blocks = self.sketch.codes.transpose(1, 2).flatten(0, 2)
        return unpack(blocks).view(-1, self.rank)

    def tensors(self) -> list[Tensor]:
        """All that a fit decides."""
        offset = [self.restored.offset] if self.restored else []
        return [*vars(self.sketch).values(), self.hot, self.used, *offset]

    def take(self, tensors: list[Tensor]) -> None:
        """From pinned memory, this does not wait for the device."""
        pairs = list(zip(self.tensors(), tensors, strict=True))
        if any(held.shape != new.shape for held, new in pairs):
            raise ValueError("a fit can only replace one of the same shapes")
        for held, new in pairs:
            held.copy_(new, non_blocking=True)

    def check(self, hidden: Tensor) -> None:
        """The kernels compute addresses from these, and would read anything without a word."""
        if (hidden.shape[1:], hidden.device) != (self.weight.shape[1:], self.weight.device):
            raise ValueError(f"states of shape {hidden.shape} on {hidden.device} do not fit")
        if not all(weight.is_contiguous() for weight in self.weights + self.tensors()):
            raise ValueError("the weight and the sketch must be contiguous")
        if self.weight.dtype.itemsize != 2 or self.sketch.projection.dtype != self.weight.dtype:
            raise ValueError("the weight and the projection must be of one 16-bit dtype")


def arrange(
    sketch: Sketch,
    weight: Weight,
    hot: Tensor,
    candidates: int,
    tokens: Tensor | None = None,
    restored: Restored | None = None,
    room: int | None = None,
) -> Operands:
    """`candidates` is a power of two from `PICKS` to `MAX_CANDIDATES`. With `room` for a higher
    rank, the sketch's own is a multiple of `rank_step(room)`."""
    size, device = len(sketch.codes), weight.device
    tokens = torch.arange(size, device=device) if tokens is None else tokens.to(device)
    rank, hot = len(sketch.offset), hot.to(device)
    block, spare = rank_step(room or rank) // 4, (room or rank) - rank
    columns = torch.arange(rank, device=device).view(4, -1, block).transpose(0, 1).flatten()
    hot_rows = _padded(weight[hot])
    bias, bridge = sketch.bias.to(device, copy=True), hot_rows[:0]
    if restored is not None:
        bridge = _padded(restored.bridge.to(bridge))
        bias[len(weight) :] += restored.offset
    projection = F.pad(sketch.projection.to(bridge)[columns], (0, 0, 0, spare))
    # With a thousand groups or more, two likely tokens seldom share one.
    lanes = min(32, 1 << max(size // 1024, 1).bit_length() - 1)
    step = max(MAX_CANDIDATES // PICKS, MAX_TILE // lanes)
    groups = math.ceil(size / lanes / step) * step
    slices = candidates // PICKS
    ids = torch.arange(lanes * groups, device=device).view(lanes, -1, slices).permute(2, 1, 0)
    excluded = (ids >= size) | torch.isin(ids, hot)
    rows = ids.flatten().clamp(max=size - 1)
    codes = sketch.codes.to(device)[rows].view(-1, MAX_TILE, rank // 4 // block, block)
    as_fitted = ("gain", "length", "centre", "level", "error")
    ordered = Sketch(
        projection=torch.cat([projection, bridge, hot_rows]),
        offset=F.pad(sketch.offset.to(device)[columns], (0, spare)),
        codes=F.pad(codes.transpose(1, 2), (0, 0, 0, 0, 0, spare // 4 // block)).contiguous(),
        scale=sketch.scale.to(device)[rows],
        bias=bias[rows].masked_fill(excluded.flatten(), EXCLUDED),
        **{name: getattr(sketch, name).to(device, copy=True) for name in as_fitted},
    )
    reach = len(hot) + int((~excluded).any(2).sum(1).clamp(max=PICKS).sum())
    sizes = len(bridge), slices, groups, lanes, reach
    used = torch.tensor(rank, dtype=torch.int32, device=device)
    return Operands(weight, restored, tokens, ordered, tokens[hot], used, *sizes)


def _padded(rows: Tensor) -> Tensor:
    """cuBLAS takes several times as long for an odd number of rows, such as a shard's hot ones."""
    return F.pad(rows, (0, 0, 0, -len(rows) % RANK_STEP))
