"""Weigh the matched tokens' evidence against the drafter's logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels.common import await_inputs, launch_options
from rdk.kernels.context import FLOOR, MATCHES, Matches


@triton.jit
def _mix(
    logits: tl.tensor,
    ids: tl.tensor,
    matched: tl.tensor,
    evidence: tl.tensor,
    foreign: tl.tensor,
    numbers: tl.tensor,
    new_logits: tl.tensor,
    new_ids: tl.tensor,
    WIDTH: tl.constexpr,
    MATCHES: tl.constexpr,
    FLOOR: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, columns, pick = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, MATCHES)
    scale, base = tl.load(numbers), tl.load(numbers + 1)
    by_size, by_longest, by_share = tl.load(numbers + 2), tl.load(numbers + 3), tl.load(numbers + 4)
    by_foreign, by_own, by_both = tl.load(numbers + 5), tl.load(numbers + 6), tl.load(numbers + 7)
    await_inputs(OVERLAP)

    cell = row * MATCHES + pick
    found, size = tl.load(matched + cell), tl.load(evidence + 3 * cell)
    bonus = base + by_size * size + by_foreign * tl.load(foreign + found, found >= 0, 0)
    bonus += by_longest * tl.load(evidence + 3 * cell + 1)
    bonus += by_share * tl.load(evidence + 3 * cell + 2)

    values = tl.load(logits + row * WIDTH + columns, columns < WIDTH, -float("inf"))
    tokens = tl.load(ids + row * WIDTH + columns, columns < WIDTH, 0)
    values -= tl.max(values, 0)
    values -= tl.log(tl.sum(tl.exp(values), 0))
    hit = tokens[:, None] == found[None, :]
    own = tl.max(tl.where(hit, tl.maximum(values, FLOOR)[:, None], FLOOR), 0)
    raised = own + bonus + own * (by_own + by_both * size)

    start = row * (WIDTH + MATCHES)
    values = tl.where(tl.max(hit.to(tl.int32), 1) > 0, -float("inf"), values * scale)
    tl.store(new_logits + start + columns, values, columns < WIDTH)
    tl.store(new_ids + start + columns, tokens, columns < WIDTH)
    tl.store(new_logits + start + WIDTH + pick, tl.where(found >= 0, raised * scale, -float("inf")))
    tl.store(new_ids + start + WIDTH + pick, tl.maximum(found, 0))


def mix(
    logits: Tensor, ids: Tensor, matches: Matches, foreign: Tensor, numbers: Tensor
) -> tuple[Tensor, Tensor]:
    """As `reference.mix`."""
    rows, width = logits.shape
    new_logits, new_ids = (x.new_empty(rows, width + MATCHES) for x in (logits, ids))
    with torch.cuda.device_of(logits):
        _mix[(rows,)](
            *(logits.contiguous(), ids.contiguous(), *matches, foreign, numbers),
            *(new_logits, new_ids),
            WIDTH=width,
            MATCHES=MATCHES,
            FLOOR=FLOOR,
            BLOCK=triton.next_power_of_2(width),
            num_warps=16,
            **launch_options(logits.device),
        )
    return new_logits, new_ids
