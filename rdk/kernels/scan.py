"""Step 2: estimate every logit from 2-bit codes on the int8 tensor cores; keep group winners."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels.common import await_inputs, is_nvidia, launch_options, sort_key
from rdk.kernels.operands import Operands


@triton.jit
def _levels(codes: tl.tensor, FIELD: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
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
def _add_block(
    sums: tl.tensor,
    packed: tl.tensor,
    query: tl.tensor,
    wanted: tl.tensor,
    BYTES: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    for field in tl.static_range(4):
        part = tl.load(query + field * BYTES, wanted, 0)
        sums = tl.dot(_levels(packed, field, PTX), part, sums, out_dtype=tl.int32)
    return sums


@triton.jit(do_not_specialize=["rows"])
def _scan(
    codes: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    z: tl.tensor,
    winners: tl.tensor,
    rows: tl.tensor,
    BYTES: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Programs that share a tile of codes run side by side, so that it is fetched once.
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    tile = tl.program_id(1)
    n = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    token_scale = tl.load(scale + n).to(tl.float32) / 32
    token_bias = tl.load(bias + n).to(tl.float32)
    own = codes + n[:, None] * BYTES + k
    query = z + m * (4 * BYTES) + k[:, None]
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.int32)
    if EARLY:  # these codes stream in while `project` still runs
        packed = tl.load(own, (k < BYTES)[None, :], 0)
    await_inputs(OVERLAP)

    if EARLY:
        sums = _add_block(sums, packed, query, (k < BYTES)[:, None] & (m < rows), BYTES, PTX)
    for start in range(EARLY * BLOCK_K, BYTES, BLOCK_K):
        inside = k < BYTES - start
        block = tl.load(own + start, inside[None, :], 0)
        sums = _add_block(sums, block, query + start, inside[:, None] & (m < rows), BYTES, PTX)
    estimates = sums.to(tl.float32) * token_scale[:, None] + token_bias[:, None]

    # The lane rides in the key's lowest bits, so one maximum gives both winner and score.
    keys = (sort_key(estimates) & -LANES) | (n % LANES)[:, None]
    best = tl.max(tl.reshape(keys, (BLOCK_N // LANES, LANES, BLOCK_M)), 1)
    group = tile * (BLOCK_N // LANES) + tl.arange(0, BLOCK_N // LANES)
    tl.store(winners + m * GROUPS + group[:, None], best, (m < rows)[None, :])


def tiles(rows: int, row_bytes: int) -> dict[str, int]:
    if rows > 8:
        block_m = min(triton.next_power_of_2(rows), 64)
        return dict(BLOCK_M=block_m, BLOCK_N=128, BLOCK_K=64, EARLY=0, num_warps=4, num_stages=2)
    if row_bytes <= 128:  # a whole tile fits in registers, so it need not wait for z
        return dict(BLOCK_M=8, BLOCK_N=256, BLOCK_K=128, EARLY=1, num_warps=4, num_stages=1)
    stages = 3 if row_bytes <= 320 else 4
    return dict(BLOCK_M=8, BLOCK_N=64, BLOCK_K=64, EARLY=0, num_warps=4, num_stages=stages)


def scan(op: Operands, z: Tensor) -> Tensor:
    """int32 [M, groups]: each group's best estimate as a sort key, tagged with its lane."""
    sketch, rows = op.sketch, len(z)
    winners = torch.empty(rows, op.groups, dtype=torch.int32, device=z.device)
    tile = tiles(rows, sketch.codes.shape[1])
    grid = triton.cdiv(rows, tile["BLOCK_M"]), len(sketch.codes) // tile["BLOCK_N"]
    _scan[grid](
        *(sketch.codes, sketch.scale, sketch.bias, z, winners, rows),
        BYTES=sketch.codes.shape[1],
        GROUPS=op.groups,
        LANES=op.lanes,
        PTX=is_nvidia(z.device),
        **tile,
        **launch_options(z.device),
    )
    return winners
