"""Between steps 2 and 3: below which estimate is a winner not worth rescoring?"""

import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels import operands
from rdk.kernels.common import EXCLUDED, await_inputs, launch_options, power_of_two, scale_to

SOFTNESS = tl.constexpr(operands.SOFTNESS)
HOT_LEAD = tl.constexpr(operands.HOT_LEAD)
DEPTH = tl.constexpr(operands.DEPTH)


@triton.jit
def _row(start: tl.tensor, SIZE: tl.constexpr, other: tl.tensor) -> tl.tensor:
    k = tl.arange(0, power_of_two(SIZE))
    return tl.load(start + k, k < SIZE, other).to(tl.float32)


@triton.jit
def _bars(
    winners: tl.tensor,
    hidden: tl.tensor,
    logits: tl.tensor,
    sketch: tl.tuple,
    result: tl.tensor,
    GROUPS: tl.constexpr,
    D: tl.constexpr,
    HOT: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, centre = tl.program_id(0), _row(sketch[0], D, 0.0)
    length, level, error = tl.load(sketch[1]), tl.load(sketch[2]), tl.load(sketch[3])
    await_inputs(OVERLAP)

    state = _row(hidden + row * D, D, 0.0)
    hot = _row(logits + row * WIDTH, HOT, EXCLUDED)
    estimates = _row(winners + row * GROUPS, GROUPS, EXCLUDED)
    hot = (tl.max(hot, 0) - tl.sum(state * centre, 0)) * scale_to(length, tl.sum(state * state, 0))
    hot += HOT_LEAD * error - level
    top, heat = tl.maximum(tl.max(estimates, 0), hot), tl.maximum(SOFTNESS * error, 1e-6)
    mass = tl.sum(tl.exp((estimates - top) / heat), 0) + tl.exp((hot - top) / heat)
    bar = top + heat * tl.log(mass) - DEPTH * error
    tl.store(result + row, tl.where((error > 0) & (bar > EXCLUDED / 2), bar, EXCLUDED / 2))


def bars(op: operands.Operands, winners: Tensor, hidden: Tensor, logits: Tensor) -> Tensor:
    """`reference.bars`, from the hot columns of `logits`."""
    sketch, result = op.sketch, winners.new_empty(len(winners))
    _bars[(len(winners),)](
        *(winners, hidden, logits, (sketch.centre, sketch.length, sketch.level, sketch.error)),
        result,
        GROUPS=op.groups,
        D=hidden.shape[1],
        HOT=len(op.hot),
        WIDTH=op.width,
        num_warps=8,
        **launch_options(winners.device),
    )
    return result
