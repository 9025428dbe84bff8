"""Step 2: estimate every logit from 2-bit codes on the int8 tensor cores; keep group winners."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels.common import await_inputs, is_nvidia, launch_options
from rdk.kernels.operands import MAX_TILE, Operands


@triton.jit
def _field(codes: tl.tensor, FIELD: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """32 times one field's levels: its two bits moved to the top of the byte, then a one."""
    if PTX:  # the same on four bytes at once, which the compiler does not find
        return tl.inline_asm_elementwise(
            f"shl.b32 $0, $1, {2 * FIELD}; lop3.b32 $0, $0, 0xC0C0C0C0, 0x20202020, 0xEA;",
            "=r,r",
            [codes],
            dtype=tl.int8,
            is_pure=True,
            pack=4,
        )
    return (codes << (2 * FIELD) & -64) | 32


@triton.jit
def _levels(codes: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """[N, B] bytes to [N, 4 B], field after field. No value leaves its register."""
    even = tl.join(_field(codes, 0, PTX), _field(codes, 2, PTX))
    odd = tl.join(_field(codes, 1, PTX), _field(codes, 3, PTX))
    fields = tl.permute(tl.join(even, odd), 0, 2, 3, 1)
    return tl.reshape(fields, (codes.shape[0], 4 * codes.shape[1]))


@triton.jit(do_not_specialize=["rows"])
def _scan(
    codes: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    used: tl.tensor,
    z: tl.tensor,
    winners: tl.tensor,
    rows: tl.tensor,
    TILE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BYTES: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Programs that share a tile of codes run side by side, so that it is fetched once.
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    group = tl.program_id(1) * (BLOCK_N // LANES) + tl.arange(0, BLOCK_N // LANES)
    # A warp holds runs of 16 rows, in both halves of the tile. With half of a group in each of
    # two such runs, the winner is found within the warp.
    HALVES: tl.constexpr = min(LANES, 2)
    lane = tl.reshape(tl.arange(0, LANES), (HALVES, 1, LANES // HALVES))
    n = tl.reshape(group[None, :, None] * LANES + lane, (BLOCK_N,))
    own = codes + (n // TILE * BLOCKS * TILE + n % TILE)[:, None] * BYTES + tl.arange(0, BYTES)
    query = z + tl.minimum(m, rows - 1) * (4 * BLOCKS * BYTES) + tl.arange(0, 4 * BYTES)[:, None]
    token_scale = tl.load(scale + n).to(tl.float32) / 32
    token_bias = tl.load(bias + n).to(tl.float32)
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.int32)
    blocks = tl.load(used) // (4 * BYTES)
    await_inputs(OVERLAP)

    for block in range(blocks):
        levels = _levels(tl.load(own + block * TILE * BYTES), PTX)
        sums = tl.dot(levels, tl.load(query + block * 4 * BYTES), sums, out_dtype=tl.int32)
    estimates = sums.to(tl.float32) * token_scale[:, None] + token_bias[:, None]

    # The lane rides in the estimate's lowest bits, so one maximum gives both winner and score.
    tagged = (estimates.to(tl.int32, bitcast=True) & -LANES) | (n % LANES)[:, None]
    tagged = tagged.to(tl.float32, bitcast=True)
    halves = tl.reshape(tagged, (HALVES, BLOCK_N // LANES, LANES // HALVES, BLOCK_M))
    best = tl.max(tl.max(halves, 0), 1)
    tl.store(winners + m * GROUPS + group[:, None], best, (m < rows)[None, :])


def tiles(rows: int) -> dict[str, int]:
    block_m = min(max(triton.next_power_of_2(rows), 8), 128)
    block_n, stages = (256, 3) if rows <= 16 else (128, 4) if rows <= 64 else (128, 3)
    return dict(BLOCK_M=block_m, BLOCK_N=block_n, num_warps=4, num_stages=stages)


def scan(op: Operands, z: Tensor) -> Tensor:
    """float32 [M, groups]: each group's best estimate, tagged with its lane."""
    sketch, rows, tile = op.sketch, len(z), tiles(len(z))
    winners = torch.empty(rows, op.groups, dtype=torch.float32, device=z.device)
    _scan[triton.cdiv(rows, tile["BLOCK_M"]), len(sketch.scale) // tile["BLOCK_N"]](
        *(sketch.codes, sketch.scale, sketch.bias, op.used, z, winners, rows),
        TILE=MAX_TILE,
        BLOCKS=sketch.codes.shape[1],
        BYTES=sketch.codes.shape[3],
        GROUPS=op.groups,
        LANES=op.lanes,
        PTX=is_nvidia(z.device),
        **tile,
        **launch_options(z.device),
    )
    return winners
