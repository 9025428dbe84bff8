"""The inner loop of a sketch's fit, in one launch in the place of two hundred."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_N = 128


@triton.jit(do_not_specialize=["count"])
def _round_block(
    columns: tl.tensor,
    feedback: tl.tensor,
    errors: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    column, n = tl.arange(0, SIZE)[:, None], tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    values = tl.load(columns + column * count + n, (n < count)[None, :], 0.0)
    for i in range(SIZE):
        value = tl.sum(tl.where(column == i, values, 0.0), 0)
        rounded = tl.minimum(tl.maximum(tl.floor(value), -2.0), 1.0) + 0.5
        tl.store(errors + i * count + n, value - rounded, n < count)
        values -= (
            tl.load(feedback + i * SIZE + column, column > i, 0.0) * (value - rounded)[None, :]
        )
        values = tl.where(column == i, rounded[None, :], values)
    tl.store(columns + column * count + n, values, (n < count)[None, :])


def round_block(columns: Tensor, feedback: Tensor) -> Tensor:
    """As `reference.round_block`, for a power of two of contiguous float32 columns."""
    (size, count), errors = columns.shape, torch.empty_like(columns)
    with torch.cuda.device_of(columns):
        _round_block[(triton.cdiv(count, _BLOCK_N),)](
            columns, feedback.contiguous(), errors, count, SIZE=size, BLOCK_N=_BLOCK_N
        )
    return errors
