"""Step 1: hidden states times [projection; bridge; hot rows of W]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels.common import await_inputs, finite, launch_options, scale_to
from rdk.kernels.operands import Operands

FEW = 16  # rows. Beyond that cuBLAS is faster, though it takes a second kernel.


@triton.jit
def _store(
    products: tl.tensor,
    squares: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    rows: tl.tensor,
    sketch: tl.tuple,
    results: tl.tuple,
    SIZES: tl.constexpr,
) -> None:
    """Put the [m, n] products in their places. `m` and `squares` are columns, and `n` is a row."""
    RANK: tl.constexpr = SIZES[0]
    LIFTED: tl.constexpr = SIZES[1]
    HOT: tl.constexpr = SIZES[2]
    WIDTH: tl.constexpr = SIZES[3]
    gain, length, offset, hot = sketch
    z, lifted, logits, ids = results

    scale = tl.load(gain) * scale_to(tl.load(length), squares)
    query = tl.floor(products * scale - tl.load(offset + n, n < RANK) + 0.5)
    query = tl.where(query > -127, tl.minimum(query, 127), -127)
    tl.store(z + m * RANK + n, query.to(tl.int8), (m < rows) & (n < RANK))
    n -= RANK
    if LIFTED:
        tl.store(lifted + m * LIFTED + n, products, (m < rows) & (n >= 0) & (n < LIFTED))
    n -= LIFTED
    is_hot = (n >= 0) & (n < HOT)
    tl.store(logits + m * WIDTH + n, finite(products), (m < rows) & is_hot)
    tl.store(ids + m * WIDTH + n, tl.load(hot + n, is_hot), (m < rows) & is_hot)


@triton.jit(do_not_specialize=["rows"])
def _project(
    hidden: tl.tensor,
    projection: tl.tensor,
    used: tl.tensor,
    sketch: tl.tuple,
    results: tl.tuple,
    rows: tl.tensor,
    D: tl.constexpr,
    SIZES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_N
    if first >= tl.load(used) and first < SIZES[0]:
        return
    m, n = tl.arange(0, BLOCK_M), first + tl.arange(0, BLOCK_N)
    # Each warp takes its own part of k. In one chain, the d / 16 dependent mma set the time.
    k = tl.arange(0, SPLIT)[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)
    left = hidden + m[None, :, None] * D + k[:, None, :]
    right = projection + n[None, None, :] * D + k[:, :, None]
    # The states once more, transposed. From Triton 3.8 on, a load that is also transposed in
    # registers is not pipelined, and this kernel then takes 2.5 times as long.
    turned = hidden + m[None, None, :] * D + k[:, :, None]
    parts = tl.zeros((SPLIT, BLOCK_M, BLOCK_N), tl.float32)
    overlaps = tl.zeros((SPLIT, BLOCK_M, BLOCK_M), tl.float32)  # the diagonal has the lengths
    await_inputs(OVERLAP)

    for start in range(0, D, SPLIT * BLOCK_K):
        inside = k < D - start
        states = tl.load(left + start, inside[:, None, :] & (m < rows)[None, :, None], 0.0)
        parts = tl.dot(states, tl.load(right + start, inside[:, :, None], 0.0), parts)
        same = tl.load(turned + start, inside[:, :, None] & (m < rows)[None, None, :], 0.0)
        overlaps = tl.dot(states, same, overlaps)
    squares = tl.sum(tl.where(m[:, None] == m, tl.sum(overlaps, 0), 0.0), 1, keep_dims=True)
    _store(tl.sum(parts, 0), squares, m[:, None], n[None, :], rows, sketch, results, SIZES)


@triton.jit
def _spread(
    hidden: tl.tensor,
    products: tl.tensor,
    sketch: tl.tuple,
    results: tl.tuple,
    D: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIZES: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, k = tl.program_id(0), tl.arange(0, BLOCK_D)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    await_inputs(OVERLAP)

    state = tl.load(hidden + row * D + k, k < D, 0.0).to(tl.float32)
    values = tl.load(products + row * COLUMNS + n, n < COLUMNS)
    m = row + tl.arange(0, 1)
    _store(values, tl.sum(state * state, 0), m, n, row + 1, sketch, results, SIZES)


def tiles(rows: int) -> dict[str, int]:
    if rows > FEW:
        return dict(BLOCK_N=512, num_warps=8)
    block_m, stages = (8, 5) if rows <= 8 else (16, 4)
    return dict(BLOCK_M=block_m, BLOCK_N=16, BLOCK_K=64, SPLIT=4, num_warps=4, num_stages=stages)


def project(op: Operands, hidden: Tensor, logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Fill the hot columns of `logits` and `ids`. Returns z, and the states past the bridge."""
    own, (rows, dim), columns = op.sketch, hidden.shape, len(op.sketch.projection)
    z = torch.empty(rows, op.rank, dtype=torch.int8, device=hidden.device)
    lifted = logits.new_empty(rows, op.lifted) if op.lifted else logits
    sketch, results = (own.gain, own.length, own.offset, op.hot), (z, lifted, logits, ids)
    tile, sizes = tiles(rows), (op.rank, op.lifted, len(op.hot), op.width)
    options = dict(D=dim, SIZES=sizes, **tile, **launch_options(hidden.device))
    blocks = triton.cdiv(columns, tile["BLOCK_N"])
    if rows <= FEW:
        _project[(blocks,)](hidden, own.projection, op.used, sketch, results, rows, **options)
    else:
        products = torch.mm(hidden, own.projection.T, out_dtype=torch.float32)
        options |= dict(COLUMNS=columns, BLOCK_D=triton.next_power_of_2(dim))
        _spread[rows, blocks](hidden, products, sketch, results, **options)
    return z, lifted
