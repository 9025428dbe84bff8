"""Step 3: pick each slice's best winners, and compute their logits from the real rows of W."""

import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels.common import (
    EXCLUDED,
    await_then_release,
    finite,
    launch_options,
    sort_key,
    take_best,
)
from rdk.kernels.operands import PICKS, Operands, Restored
from rdk.kernels.weights import described, load_rows


@triton.jit
def _logit(
    state: tl.tensor,
    weight: tl.tuple,
    row: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    D: tl.constexpr = LAYOUT[1]
    rows, total = tl.full((1,), 0, tl.int64) + row, tl.zeros((1, BLOCK_K), tl.float32)
    for start in tl.static_range(0, D, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        values = load_rows(weight, rows, tl.full((1,), 1, tl.int1), start, LAYOUT, BLOCK_K, DTYPE)
        total += values.to(tl.float32) * tl.load(state + k, k < D, 0.0).to(tl.float32)
    return tl.sum(tl.sum(total, 1), 0)


@triton.jit
def _rescore(
    winners: tl.tensor,
    bars: tl.tensor | None,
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
    EACH: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Rows of one tree pick many of the same tokens: side by side, they find them in L2.
    row, slice_, first = tl.program_id(0), tl.program_id(1), tl.program_id(2) * EACH
    per_slice: tl.constexpr = GROUPS // SLICES
    dtype: tl.constexpr = hidden.dtype.element_ty
    groups, picks = tl.arange(0, BLOCK_G), first + tl.arange(0, EACH)
    found, found_ids = tl.full((EACH,), -float("inf"), tl.float32), tl.zeros((EACH,), tl.int64)
    found_ids += tl.load(tokens)
    await_then_release(OVERLAP)

    own = winners + row * GROUPS + slice_ * per_slice
    keys = sort_key(tl.load(own + groups, groups < per_slice, EXCLUDED))
    bar = sort_key(tl.full((), EXCLUDED / 2, tl.float32) if bars is None else tl.load(bars + row))
    best, group, keys = take_best(keys, groups)
    for _ in range(first):
        best, group, keys = take_best(keys, groups)
    pick = first
    while (pick < first + EACH) & (best > bar):
        picked = (sort_key(best) & (LANES - 1)) * GROUPS + group * SLICES + slice_
        token = tl.load(tokens + picked)
        if LIFTED and picked >= OWN:
            state = lifted + row * LIFTED
            logit = _logit(state, target, token - TARGET_START, TARGET, BLOCK_K, dtype)
            logit += tl.load(state + TARGET[1]) + tl.load(offset)
        else:
            logit = _logit(hidden + row * LAYOUT[1], weight, picked, LAYOUT, BLOCK_K, dtype)
        found = tl.where(picks == pick, finite(logit), found)
        found_ids = tl.where(picks == pick, token, found_ids)
        best, group, keys = take_best(keys, groups)
        pick += 1

    cells = (row + 1) * WIDTH - (SLICES - slice_) * PICKS + picks
    tl.store(logits + cells, found)
    tl.store(ids + cells, found_ids)


def tiles(rows: int) -> dict[str, int]:
    """`EACH` is how many of a slice's picks one program takes, in turn."""
    each, warps = (1, 4) if rows <= 4 else (1, 1) if rows <= 16 else (PICKS, 4)
    return dict(EACH=each, BLOCK_K=1024, num_warps=warps)


def rescore(
    op: Operands,
    winners: Tensor,
    bars: Tensor | None,
    lifted: Tensor,
    hidden: Tensor,
    logits: Tensor,
    ids: Tensor,
) -> None:
    """Fill the candidates' columns of `logits` and `ids`."""
    restored = op.restored or Restored(op.weight, 0, lifted, op.sketch.gain)  # else never read
    tile = tiles(len(hidden))
    own, layout = described(op.weight, tile["BLOCK_K"])
    theirs, their_layout = described(restored.weight, tile["BLOCK_K"])
    _rescore[len(hidden), op.slices, PICKS // tile["EACH"]](
        *(winners, bars, hidden, own, op.tokens, lifted, theirs, restored.offset, logits, ids),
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
