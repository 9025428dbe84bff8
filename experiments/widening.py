"""A real sketch, grown to a larger shape for timing.

A step on it moves the bytes and does the sums of the large shape. It has the margins of the real
one, and so skips the same candidates. The added tokens are never candidates.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.heads.sketch.fit import FittedSketch
from rdk.kernels.operands import pack, unpack


def wider_weight(real: Tensor, size: int, dim: int) -> Tensor:
    """For the real states, padded with zeros."""
    weight = torch.randn(size, dim, device=real.device, dtype=real.dtype).mul_(0.02)
    weight[: len(real), : real.shape[1]] = real
    return weight


def wider_sketch(fitted: FittedSketch, size: int, dim: int, rank: int) -> FittedSketch:
    """The added columns come in pairs that cancel. On zeros, a chip would run faster."""
    real = fitted.sketch
    own_size, (own_rank, own_dim) = len(real.codes), real.projection.shape
    twins = torch.arange((rank - own_rank) // 2, device=real.codes.device) % own_rank
    columns = torch.cat([torch.arange(own_rank).to(twins), twins, twins])
    rows = torch.arange(size).to(twins) % own_size
    levels = unpack(real.codes)[rows]
    sketch = replace(
        real,
        projection=F.pad(real.projection[columns], (0, dim - own_dim)),
        offset=real.offset[columns],
        codes=pack(torch.cat([levels, levels[:, twins], -levels[:, twins]], 1)),
        scale=real.scale[rows],
        bias=F.pad(real.bias, (0, size - own_size), value=-1000),
        centre=F.pad(real.centre, (0, dim - own_dim)),
    )
    return replace(fitted, sketch=sketch)
