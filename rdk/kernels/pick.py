"""From every row's exact logit to the best of each group, which is all that a draft can use."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels import PICKED
from rdk.kernels.common import await_then_release, finite, launch_options

_BLOCK_G, _LANES = 64, 32


@triton.jit
def _pick(
    products: tl.tensor,
    tokens: tl.tensor,
    logits: tl.tensor,
    ids: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_G + tl.arange(0, BLOCK_G)
    first = tl.arange(0, LANES)[:, None] * GROUPS + group
    best, columns = tl.full(first.shape, -float("inf"), tl.float32), first * 0
    await_then_release(OVERLAP)

    for start in range(0, SIZE, LANES * GROUPS):
        inside = start + first < SIZE
        values = finite(tl.load(products + row * SIZE + start + first, inside).to(tl.float32))
        is_better = inside & (values > best)
        best, columns = (
            tl.where(is_better, values, best),
            tl.where(is_better, start + first, columns),
        )
    top = tl.max(best, 0)
    column = tl.min(tl.where(best == top[None, :], columns, SIZE), 0)
    tl.store(logits + row * GROUPS + group, top)
    tl.store(ids + row * GROUPS + group, tl.load(tokens + column))


def pick(products: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """As `reference.pick`."""
    rows, size = products.shape
    logits = torch.empty(rows, PICKED, dtype=torch.float32, device=products.device)
    ids = tokens.new_empty(rows, PICKED)
    with torch.cuda.device_of(products):
        _pick[rows, PICKED // _BLOCK_G](
            *(products.contiguous(), tokens, logits, ids),
            SIZE=size,
            GROUPS=PICKED,
            BLOCK_G=_BLOCK_G,
            LANES=_LANES,
            **launch_options(products.device),
        )
    return logits, ids
