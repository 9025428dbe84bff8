"""A fitted sketch, and the order in which the kernels read it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

RANK_STEP = 64  # a row of codes is a whole number of 16-byte loads
PICKS = 4  # candidates from each slice
MAX_CANDIDATES = 256
MAX_TILE = 256  # tokens; the scan's tiles divide this
EXCLUDED = -(2.0**120)  # the bias of hot and padding tokens: finite, so that it can carry a tag


@dataclass(frozen=True)
class Sketch:
    """Token t's logit, up to a constant, is about scale[t] * (levels[t] @ z) + bias[t].

    z = round(gain * projection @ h - offset), held to int8. The levels are -3, -1, 1 and 3.
    """

    projection: Tensor  # bfloat16 [r, d], within [-1, 1] so that float16 can hold it too
    gain: Tensor  # float32 []
    offset: Tensor  # float32 [r]
    codes: Tensor  # int8 [V, r / 4], see `pack`
    scale: Tensor  # bfloat16 [V]
    bias: Tensor  # bfloat16 [V]


def pack(levels: Tensor) -> Tensor:
    """[V, r] levels to [V, r / 4] bytes. From the top, byte j holds columns j, j + r / 4, ..."""
    fields = (levels.to(torch.int8) >> 1 & 3).chunk(4, 1)
    return fields[0] << 6 | fields[1] << 4 | fields[2] << 2 | fields[3]


def unpack(codes: Tensor) -> Tensor:
    return torch.cat([(codes << shift >> 5) | 1 for shift in (0, 2, 4, 6)], 1)


@dataclass(frozen=True)
class Operands:
    """A sketch on the weight's device, its tokens ordered as [slice, group in slice, lane].

    The token at [s, j, lane] has id lane * groups + j * slices + s. Neighbouring ids, which are
    often likely together, thus never compete within a group or a slice.
    """

    weight: Tensor  # [V, d], the engine's own
    sketch: Sketch
    hot: Tensor  # int64 [H]
    slices: int
    groups: int
    lanes: int
    reach: int  # how many distinct tokens a step scores

    @property
    def width(self) -> int:
        return len(self.hot) + self.slices * PICKS

    def tensors(self) -> list[Tensor]:
        """All that a fit decides."""
        return [*vars(self.sketch).values(), self.hot]

    def check(self, hidden: Tensor) -> None:
        """The kernels compute addresses from these, and would read anything without a word."""
        if (hidden.shape[1:], hidden.device) != (self.weight.shape[1:], self.weight.device):
            raise ValueError(f"states of shape {hidden.shape} on {hidden.device} do not fit")
        if not all(tensor.is_contiguous() for tensor in [self.weight, *self.tensors()]):
            raise ValueError("the weight and the sketch must be contiguous")
        if self.weight.element_size() != 2 or self.sketch.projection.dtype != self.weight.dtype:
            raise ValueError("the weight and the projection must be of one 16-bit dtype")


def arrange(sketch: Sketch, weight: Tensor, hot: Tensor, candidates: int) -> Operands:
    """`candidates` is a power of two from `PICKS` to `MAX_CANDIDATES`."""
    size, device = len(weight), weight.device
    # With a thousand groups or more, two likely tokens seldom share one.
    lanes = min(32, 1 << max(size // 1024, 1).bit_length() - 1)
    step = max(MAX_CANDIDATES // PICKS, MAX_TILE // lanes)
    groups = math.ceil(size / lanes / step) * step
    slices = candidates // PICKS
    ids = torch.arange(lanes * groups, device=device).view(lanes, -1, slices).permute(2, 1, 0)
    hot = hot.to(device, copy=True)
    excluded = (ids >= size) | torch.isin(ids, hot)
    rows = ids.flatten().clamp(max=size - 1)
    ordered = Sketch(
        projection=sketch.projection.to(weight, copy=True).contiguous(),
        gain=sketch.gain.to(device, copy=True),
        offset=sketch.offset.to(device, copy=True),
        codes=sketch.codes.to(device)[rows],
        scale=sketch.scale.to(device)[rows],
        bias=sketch.bias.to(device)[rows].masked_fill(excluded.flatten(), EXCLUDED),
    )
    reach = len(hot) + int((~excluded).any(2).sum(1).clamp(max=PICKS).sum())
    return Operands(weight, ordered, hot, slices, groups, lanes, reach)
