"""Step 1: hidden states times [projection; bridge; hot rows of W]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels.common import await_inputs, finite, launch_options, power_of_two, scale_to
from rdk.kernels.operands import Operands

FEW = 8  # rows. Beyond that cuBLAS is faster, though it takes a second kernel.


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
    """Put the products in their places. `m`, `n` and `squares` broadcast to their shape."""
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
    OVERLAP: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_N
    if first >= tl.load(used) and first < SIZES[0]:
        return
    m, n = tl.arange(0, BLOCK_M), first + tl.arange(0, BLOCK_N)
    # Two axes only: from Triton 3.8 on, a dot with a third one takes over twice as long here.
    k, products = tl.arange(0, BLOCK_K), tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    await_inputs(OVERLAP)

    for start in range(0, D, BLOCK_K):
        down, across = (start + k)[:, None], (start + k)[None, :]
        states = tl.load(hidden + m * D + down, (m < rows) & (down < D), 0.0)
        weights = tl.load(projection + n[:, None] * D + across, across < D, 0.0)
        products = tl.dot(weights, states, products)
    squares, whole = tl.zeros((1, BLOCK_M), tl.float32), tl.arange(0, power_of_two(D))
    if first < SIZES[0]:
        for row in tl.range(rows, loop_unroll_factor=2):
            state = tl.load(hidden + row * D + whole, whole < D, 0.0).to(tl.float32)
            squares = tl.where(m == row, tl.sum(state * state, 0), squares)
    _store(products, squares, m[None, :], n[:, None], rows, sketch, results, SIZES)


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
    return dict(BLOCK_M=FEW, BLOCK_N=32, BLOCK_K=256, num_warps=2, num_stages=5)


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
