"""Step 1: hidden states times [projection; bridge; hot rows of W]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels.common import await_inputs, finite, launch_options
from rdk.kernels.operands import Operands


@triton.jit
def _scale_to(
    length: tl.tensor,
    hidden: tl.tensor,
    m: tl.tensor,
    rows: tl.tensor,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    """For each of these rows, the factor that gives its state this length."""
    squares = tl.zeros((BLOCK_M, 256), tl.float32)
    for start in tl.range(0, D, 256, num_stages=1, loop_unroll_factor=8):
        k = start + tl.arange(0, 256)
        state = tl.load(hidden + m[:, None] * D + k, (m < rows)[:, None] & (k < D), 0.0)
        squares += state.to(tl.float32) * state.to(tl.float32)
    return tl.where(length > 0, length / tl.sqrt(tl.maximum(tl.sum(squares, 1), 1e-30)), 1.0)


@triton.jit(do_not_specialize=["rows"])
def _project(
    hidden: tl.tensor,
    projection: tl.tensor,
    offset: tl.tensor,
    weight: tl.tensor,
    hot: tl.tensor,
    tokens: tl.tensor,
    z: tl.tensor,
    lifted: tl.tensor,
    logits: tl.tensor,
    ids: tl.tensor,
    gain: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
    D: tl.constexpr,
    RANK: tl.constexpr,
    LIFTED: tl.constexpr,
    HOT: tl.constexpr,
    WIDTH: tl.constexpr,
    UNPACKED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    first = tl.program_id(1) * BLOCK_N
    n = first + tl.arange(0, BLOCK_N)
    column = n - RANK - LIFTED  # among the hot rows
    is_hot = first >= RANK + LIFTED
    await_inputs(OVERLAP)
    hot_row = tl.load(hot + column, (column >= 0) & (column < HOT), 0)
    token = tl.load(tokens + hot_row)
    if UNPACKED:  # `weight` holds the hot rows alone
        hot_row = tl.minimum(column, HOT - 1).to(tl.int64)
    source = weight if is_hot else projection
    row_start = tl.where(is_hot, hot_row, n) * D

    # Each warp takes its own part of k. In one chain, the d / 16 dependent mma set the time.
    k = tl.arange(0, SPLIT)[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)
    left = hidden + m[None, :, None] * D + k[:, None, :]
    right = source + row_start[None, None, :] + k[:, :, None]
    parts = tl.zeros((SPLIT, BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, D, SPLIT * BLOCK_K):
        inside = k < D - start
        a = tl.load(left + start, inside[:, None, :] & (m < rows)[None, :, None], 0.0)
        b = tl.load(right + start, inside[:, :, None], 0.0)
        parts = tl.dot(a, b, parts)
    total = tl.sum(parts, 0)

    if is_hot:
        cell = m[:, None] * WIDTH + column
        wanted = (m < rows)[:, None] & (column < HOT)
        tl.store(logits + cell, finite(total), wanted)
        tl.store(ids + cell, token[None, :], wanted)
    elif first >= RANK:
        tl.store(lifted + m[:, None] * LIFTED + n - RANK, total, (m < rows)[:, None])
    else:
        scale = tl.load(gain) * _scale_to(tl.load(length), hidden, m, rows, D, BLOCK_M)
        query = tl.floor(total * scale[:, None] - tl.load(offset + n) + 0.5)
        query = tl.where(query > -127, tl.minimum(query, 127), -127)
        tl.store(z + m[:, None] * RANK + n, query.to(tl.int8), (m < rows)[:, None])


def tiles(rows: int) -> dict[str, int]:
    if rows <= 64:
        block_m = 8 if rows <= 8 else 16
        return dict(BLOCK_M=block_m, BLOCK_N=16, BLOCK_K=64, SPLIT=4, num_warps=4, num_stages=5)
    return dict(BLOCK_M=16, BLOCK_N=32, BLOCK_K=64, SPLIT=4, num_warps=4, num_stages=3)


def project(op: Operands, hidden: Tensor, logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Fill the hot columns of `logits` and `ids`. Returns z, and the states past the bridge."""
    sketch, (rows, dim), tile = op.sketch, hidden.shape, tiles(len(hidden))
    z = torch.empty(rows, op.rank, dtype=torch.int8, device=hidden.device)
    lifted = logits.new_empty(rows, op.lifted) if op.lifted else logits
    columns = len(sketch.projection) + len(op.hot)
    weight = op.weight if op.hot_rows is None else op.hot_rows
    _project[triton.cdiv(rows, tile["BLOCK_M"]), triton.cdiv(columns, tile["BLOCK_N"])](
        *(hidden, sketch.projection, sketch.offset, weight, op.hot, op.tokens),
        *(z, lifted, logits, ids, sketch.gain, sketch.length, rows),
        D=dim,
        RANK=op.rank,
        LIFTED=op.lifted,
        HOT=len(op.hot),
        WIDTH=op.width,
        UNPACKED=op.hot_rows is not None,
        **tile,
        **launch_options(hidden.device),
    )
    return z, lifted
