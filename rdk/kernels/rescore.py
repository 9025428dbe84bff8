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
from rdk.kernels.operands import PICKS, Operands


@triton.jit
def _rescore(
    winners: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    ids: tl.tensor,
    D: tl.constexpr,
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
    token = tl.full((PICKS,), -1, tl.int32)
    for i in tl.static_range(PICKS):
        best, group, keys = take_best(keys, groups)
        found = (best & (LANES - 1)) * GROUPS + group * SLICES + slice_
        token = tl.where((pick == i) & (best > floor), found, token)
    live = token >= 0
    token = tl.maximum(token, 0).to(tl.int64)

    total = tl.zeros((PICKS, BLOCK_K), tl.float32)
    for start in tl.static_range(0, D, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        state = tl.load(hidden + row * D + k, k < D, 0.0)
        rows = tl.load(weight + token[:, None] * D + k, k < D, 0.0)
        total += rows.to(tl.float32) * state.to(tl.float32)

    cell = (row + 1) * WIDTH - (SLICES - slice_) * PICKS + pick
    tl.store(logits + cell, tl.where(live, finite(tl.sum(total, 1)), -float("inf")))
    tl.store(ids + cell, token)


def tiles(rows: int) -> dict[str, int]:
    return dict(BLOCK_K=2048, num_warps=8 if rows <= 8 else 2)


def rescore(op: Operands, winners: Tensor, hidden: Tensor, logits: Tensor, ids: Tensor) -> None:
    """Fill the candidates' columns of `logits` and `ids`."""
    _rescore[len(hidden), op.slices](
        *(winners, hidden, op.weight, logits, ids),
        D=hidden.shape[1],
        WIDTH=op.width,
        SLICES=op.slices,
        GROUPS=op.groups,
        LANES=op.lanes,
        PICKS=PICKS,
        BLOCK_G=triton.next_power_of_2(op.groups // op.slices),
        **tiles(len(hidden)),
        **launch_options(hidden.device),
    )
