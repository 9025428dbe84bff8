"""Step 3: pick each slice's best winners, and compute their logits from the real rows of W."""

import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels.common import (
    EXCLUDED,
    TAKEN,
    await_inputs,
    finite,
    launch_options,
    sort_key,
    take_best,
)
from rdk.kernels.operands import PICKS, Operands, Restored
from rdk.kernels.weights import described, load_rows


@triton.jit
def _products(
    state: tl.tensor,
    weight: tl.tuple,
    rows: tl.tensor,
    wanted: tl.tensor,
    total: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    D: tl.constexpr = LAYOUT[1]
    for start in tl.static_range(0, D, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        values = load_rows(weight, rows, wanted, start, LAYOUT, BLOCK_K, DTYPE)
        total += values.to(tl.float32) * tl.load(state + k, k < D, 0.0).to(tl.float32)
    return total


@triton.jit
def _rescore(
    winners: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tuple,
    tokens: tl.tensor,
    lifted: tl.tensor,
    target: tl.tuple,
    offset: tl.tensor,
    logits: tl.tensor,
    ids: tl.tensor,
    OWN: tl.constexpr,
    LAYOUT: tl.constexpr,
    LIFTED: tl.constexpr,
    TARGET: tl.constexpr,
    TARGET_START: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    PICKS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Rows of one tree pick many of the same tokens: side by side, they find them in L2.
    row, slice_ = tl.program_id(0), tl.program_id(1)
    per_slice: tl.constexpr = GROUPS // SLICES
    groups, pick = tl.arange(0, BLOCK_G), tl.arange(0, PICKS)
    await_inputs(OVERLAP)

    keys = tl.load(winners + row * GROUPS + slice_ * per_slice + groups, groups < per_slice, TAKEN)
    floor = sort_key(tl.full((), EXCLUDED / 2, tl.float32))
    picked = tl.full((PICKS,), -1, tl.int32)
    for i in tl.static_range(PICKS):
        best, group, keys = take_best(keys, groups)
        found = (best & (LANES - 1)) * GROUPS + group * SLICES + slice_
        picked = tl.where((pick == i) & (best > floor), found, picked)
    live = picked >= 0
    picked = tl.maximum(picked, 0).to(tl.int64)
    token, is_own = tl.load(tokens + picked), picked < OWN

    total = tl.zeros((PICKS, BLOCK_K), tl.float32)
    dtype: tl.constexpr = hidden.dtype.element_ty
    total = _products(
        hidden + row * LAYOUT[1], weight, picked, is_own, total, LAYOUT, BLOCK_K, dtype
    )
    constant = tl.zeros((PICKS,), tl.float32)
    if LIFTED:
        state, theirs = lifted + row * LIFTED, token - TARGET_START
        total = _products(state, target, theirs, ~is_own, total, TARGET, BLOCK_K, dtype)
        constant = tl.where(is_own, 0.0, tl.load(state + TARGET[1]) + tl.load(offset))

    cell = (row + 1) * WIDTH - (SLICES - slice_) * PICKS + pick
    tl.store(logits + cell, tl.where(live, finite(tl.sum(total, 1) + constant), -float("inf")))
    tl.store(ids + cell, token)


def tiles(rows: int) -> dict[str, int]:
    return dict(BLOCK_K=2048, num_warps=8 if rows <= 8 else 2)


def rescore(
    op: Operands, winners: Tensor, lifted: Tensor, hidden: Tensor, logits: Tensor, ids: Tensor
) -> None:
    """Fill the candidates' columns of `logits` and `ids`."""
    restored = op.restored or Restored(op.weight, 0, lifted, op.sketch.gain)  # else never read
    tile = tiles(len(hidden))
    own, layout = described(op.weight, tile["BLOCK_K"])
    theirs, their_layout = described(restored.weight, tile["BLOCK_K"])
    _rescore[len(hidden), op.slices](
        *(winners, hidden, own, op.tokens, lifted, theirs, restored.offset, logits, ids),
        OWN=len(op.weight),
        LAYOUT=layout,
        LIFTED=op.lifted,
        TARGET=their_layout,
        TARGET_START=restored.start,
        WIDTH=op.width,
        SLICES=op.slices,
        GROUPS=op.groups,
        LANES=op.lanes,
        PICKS=PICKS,
        BLOCK_G=triton.next_power_of_2(op.groups // op.slices),
        **tile,
        **launch_options(hidden.device),
    )
