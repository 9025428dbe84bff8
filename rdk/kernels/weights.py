"""Reading rows of a weight inside a kernel, whether it is plain or quantised."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdk.quantised import Quantised, Weight

_KINDS = ("plain", "fp8", "int8", "uint8", "uint4", "fp4")
_PLAIN, _FP8, _INT8, _UINT8, _UINT4, _FP4 = (tl.constexpr(n) for n in range(len(_KINDS)))


def described(weight: Weight, block_k: int) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """The `parts` and the `LAYOUT` that `load_rows` takes, for blocks of this width."""
    if isinstance(weight, Tensor):
        return (weight,), (0, weight.shape[1], weight.shape[1])
    scales, groups = weight.scales, weight.scales.shape[1]
    scales = scales.view(torch.uint8) if scales.dtype == torch.float8_e4m3fn else scales
    run = block_k if groups == 1 else min(weight.group & -weight.group, block_k)  # of one scale
    parts = (weight.codes, scales, weight.factor, *weight.parts[2:])
    kind, stride = _KINDS.index(weight.kind), weight.codes.shape[1]
    return parts, (kind, weight.dim, stride, groups, weight.group, run)


@triton.jit
def _e4m3(byte: tl.tensor) -> tl.tensor:
    """By way of float16, as cards before Ada have no fp8 type."""
    bits = byte.to(tl.uint16)
    bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _e2m1(nibble: tl.tensor) -> tl.tensor:
    bits = nibble.to(tl.uint16)
    bits = ((bits & 8) << 12) | ((bits & 7) << 9)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def _codes(
    first: tl.tensor,
    wanted: tl.tensor,
    start: tl.tensor,
    KIND: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    EACH: tl.constexpr = 2 if KIND >= _UINT4 else 1
    k = start // EACH + tl.arange(0, BLOCK_K // EACH)[None, :]
    byte = tl.load(first + k, wanted & (k < STRIDE), 0)
    if KIND == _FP8:
        values = _e4m3(byte)
    elif KIND == _INT8:
        values = byte.to(tl.int8, bitcast=True).to(tl.float32)
    elif KIND == _UINT8:
        values = byte.to(tl.float32) - 128
    elif KIND == _UINT4:
        values = tl.interleave(byte & 15, byte >> 4).to(tl.float32) - 8
    else:
        values = _e2m1(tl.interleave(byte & 15, byte >> 4))
    return values


@triton.jit
def load_rows(
    parts: tl.tuple,
    rows: tl.tensor,
    wanted: tl.tensor,
    start: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK_K] from column `start` on. Past the last column, the values mean nothing."""
    first, wanted = parts[0] + rows[:, None] * LAYOUT[2], wanted[:, None]
    if LAYOUT[0] == _PLAIN:
        k = start + tl.arange(0, BLOCK_K)[None, :]
        values = tl.load(first + k, wanted & (k < LAYOUT[1]), 0.0)
    else:
        GROUPS: tl.constexpr = LAYOUT[3]
        RUN: tl.constexpr = LAYOUT[5]
        k = start + tl.arange(0, BLOCK_K // RUN)[None, :] * RUN
        cell, inside = rows[:, None] * GROUPS + k // LAYOUT[4], wanted & (k < LAYOUT[1])
        scales = tl.load(parts[1] + cell, inside, 0)
        if scales.dtype == tl.uint8:
            scales = _e4m3(scales)
        runs = _codes(first, wanted, start, LAYOUT[0], LAYOUT[2], BLOCK_K)
        runs = tl.reshape(runs, (rows.shape[0], BLOCK_K // RUN, RUN))
        if len(parts) > 3:
            runs -= tl.load(parts[3] + cell, inside, 0).to(tl.float32)[:, :, None]
        runs *= (scales.to(tl.float32) * parts[2])[:, :, None]
        values = tl.reshape(runs, (rows.shape[0], BLOCK_K)).to(DTYPE)
    return values


@triton.jit(do_not_specialize=["count"])
def _product(
    hidden: tl.tensor,
    parts: tl.tuple,
    logits: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    D: tl.constexpr = LAYOUT[1]
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, D, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[:, None]
        states = tl.load(hidden + m * D + k, (m < count) & (k < D), 0.0)
        rows = load_rows(parts, n, n < SIZE, start, LAYOUT, BLOCK_K, states.dtype)
        total = tl.dot(rows, states, total)
    tl.store(logits + m * SIZE + n[:, None], total, (m < count) & (n < SIZE)[:, None])


def product(hidden: Tensor, weight: Quantised) -> Tensor:
    """As `reference.product`, for 16-bit states."""
    hidden, size = hidden.to(weight.dtype).contiguous(), len(weight)
    logits = torch.empty(len(hidden), size, dtype=torch.float32, device=hidden.device)
    tile = dict(BLOCK_M=16 if len(hidden) <= 16 else 128, BLOCK_N=64, BLOCK_K=64)
    parts, layout = described(weight.contiguous(), tile["BLOCK_K"])
    grid = triton.cdiv(len(hidden), tile["BLOCK_M"]), triton.cdiv(size, tile["BLOCK_N"])
    with torch.cuda.device_of(hidden):
        _product[grid](hidden, parts, logits, len(hidden), SIZE=size, LAYOUT=layout, **tile)
    return logits
