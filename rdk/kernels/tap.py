"""Noting a draft step's states, and labelling them as the target's tokens join the history."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels import samples as layout
from rdk.kernels.common import await_inputs, launch_options, power_of_two
from rdk.kernels.context import Context, History
from rdk.kernels.match import UNSPECIALISED, WARPS, arguments, depth_of, store_matches, text_of
from rdk.kernels.samples import Samples

NOTED, FILLED = tl.constexpr(layout.NOTED), tl.constexpr(layout.FILLED)
FIRST_STEPS, LATER_STEPS = tl.constexpr(layout.FIRST_STEPS), tl.constexpr(layout.LATER_STEPS)
ACCEPTED, FOREIGN = tl.constexpr(layout.ACCEPTED), tl.constexpr(layout.FOREIGN)
REQUEST_SHIFT, LENGTH_SHIFT = tl.constexpr(layout.REQUEST_SHIFT), tl.constexpr(layout.LENGTH_SHIFT)
_DEEPEST = 64  # steps of a draft, unless it is known to have more
_COMPILED: dict[tuple[Any, ...], Any] = {}


@triton.jit
def _key(request: tl.tensor, length: tl.tensor) -> tl.tensor:
    return (request << REQUEST_SHIFT) + (length.to(tl.int64) << LENGTH_SHIFT)


@triton.jit
def _hashed(tokens: tl.tensor, step: tl.tensor) -> tl.tensor:
    """As `reference_tap.hashed`."""
    return (tokens.to(tl.int64) + 1) * ((step + 1) * (step + 7919) * 401 + 1)


@triton.jit(
    do_not_specialize=[*UNSPECIALISED["do_not_specialize"], "rows"],
    do_not_specialize_on_alignment=UNSPECIALISED["do_not_specialize_on_alignment"],
)
def _note(
    tokens: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    branches: tl.tensor,
    drafted: tl.tensor | None,
    width: tl.tensor,
    stride: tl.tensor,
    depth: tl.tensor,
    each: tl.tensor,
    by_slot: tl.tensor,
    rows: tl.tensor,
    requests: tl.tensor,
    hidden: tl.tensor,
    samples: tl.tuple,
    IS_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    D: tl.constexpr,
    DEEPEST: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    states, keys, hashes, ids, tally = samples
    await_inputs(OVERLAP)
    depth = depth_of(drafted, depth)
    filled = tl.load(tally + FILLED)
    first, later = tl.load(tally + FIRST_STEPS), tl.load(tally + LATER_STEPS)
    tl.debug_barrier()  # every thread has read the tally before one writes it
    tl.store(tally + FIRST_STEPS, first + 1, depth == 0)
    tl.store(tally + LATER_STEPS, later + 1, (depth > 0) | IS_BLOCK)

    if filled < SIZE:
        turn, step = tl.arange(0, NOTED), tl.arange(0, DEEPEST)[None, :]
        row = (tl.where(rows > NOTED, (first + later) * NOTED, 0) + turn) % rows
        slot = tl.load(slots + row // each)
        request = tl.load(requests + slot, (slot >= 0) & (turn < rows), 0)
        cell = filled + tl.cumsum((request > 0).to(tl.int32), 0) - 1
        kept = (request > 0) & (cell < SIZE)
        key = _key(request, tl.load(lengths + slot, kept, 0)) + (row % each if IS_BLOCK else depth)
        branch = tl.load(branches + row[:, None] * stride + step, step < depth, -1)
        tl.store(keys + cell, key, kept)
        tl.store(hashes + cell, tl.sum(_hashed(branch, step), 1), kept)
        tl.store(ids + cell, -1, kept)
        tl.store(tally + FILLED, filled + tl.sum(kept.to(tl.int32), 0))
        BLOCK: tl.constexpr = min(power_of_two(D), 4096)
        for start in range(0, D, BLOCK):
            k = start + tl.arange(0, BLOCK)[None, :]
            values = tl.load(hidden + row[:, None] * D + k, kept[:, None] & (k < D))
            tl.store(states + cell[:, None] * D + k, values, kept[:, None] & (k < D))


def note(samples: Samples, history: History, context: Context, hidden: Tensor) -> None:
    """As `reference_tap.note`."""
    rows, dim = hidden.shape
    with torch.cuda.device_of(hidden):
        _note[(1,)](
            *(*arguments(context, rows), rows, history.requests, hidden.contiguous()),
            (*samples[:4], samples.tally),
            IS_BLOCK=context.is_block,
            SIZE=samples.size,
            D=dim,
            DEEPEST=_DEEPEST,
            num_warps=16,
            **launch_options(hidden.device),
        )


@triton.jit(
    do_not_specialize=["stride"], do_not_specialize_on_alignment=["slots", "written", "counts"]
)
def _verified(
    tokens: tl.tensor,
    lengths: tl.tensor,
    requests: tl.tensor,
    slots: tl.tensor,
    written: tl.tensor,
    counts: tl.tensor,
    foreign: tl.tensor,
    keys: tl.tensor,
    hashes: tl.tensor,
    ids: tl.tensor,
    matches: tl.tensor,
    evidence: tl.tensor,
    tally: tl.tensor,
    stride: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = SIZES[0]
    row, step, cells = tl.program_id(0), tl.arange(0, SIZES[1]), tl.arange(0, SIZES[2])
    slot, count = tl.load(slots + row), tl.load(counts + row).to(tl.int32)
    if slot < 0:
        return
    new = tl.load(written + row * stride + step, step < count, -1)
    text = text_of(tokens, lengths + slot, slot, written + row * stride, WIDTH)
    length, request = text[2], tl.load(requests + slot)

    if (request > 0) & (count > 0):
        outside = tl.load(foreign + new, (step < count - 1) & (new >= 0), 0)
        tl.atomic_add(tally + ACCEPTED, count.to(tl.int64) - 1, sem="relaxed")
        tl.atomic_add(tally + FOREIGN, tl.sum(outside.to(tl.int64), 0), sem="relaxed")
        if SIZES[3]:
            depths = tl.load(keys + cells, cells < tl.load(tally + FILLED), 0) - _key(
                request, length
            )
            noted = tl.load(hashes + cells)
            for depth in range(count):
                branch = tl.sum(tl.where(step < depth, _hashed(new, step), 0), 0)
                is_on_branch = (depths == depth) & ((noted == 0) | (noted == branch))
                cell = tl.max(tl.where(is_on_branch, cells, -1), 0)
                if cell >= 0:
                    tl.store(ids + cell, tl.load(written + row * stride + depth))
                    store_matches(text, length + depth, matches, evidence, cell)

    tl.debug_barrier()  # every thread has read the length before one writes it
    tl.store(text[0] + ((length + step) & (WIDTH - 1)), new, step < count)
    tl.store(lengths + slot, length + count)
    tl.store(requests + slot, tl.abs(request), count > 0)


def verified(
    samples: Samples,
    history: History,
    slots: Tensor,
    tokens: Tensor,
    counts: Tensor,
    foreign: Tensor,
    labels: bool,
) -> None:
    """As `reference_tap.verified`. This launch, on the current device, is all that most cycles ask
    of the host."""
    steps = _DEEPEST if tokens.shape[1] <= _DEEPEST else triton.next_power_of_2(tokens.shape[1])
    given = slots.contiguous(), tokens.contiguous(), counts.contiguous()
    sizes = history.tokens.shape[1], steps, samples.size, labels
    held = history.tokens, history.lengths, history.requests
    grid = tokens.shape[0], 1, 1
    all_ = *held, *given, foreign, *samples[1:], tokens.shape[1], sizes
    # Triton takes longer to find a compiled kernel than to launch it. Nothing else tells two apart.
    key = tokens.device, sizes, slots.dtype, tokens.dtype, counts.dtype
    if kernel := _COMPILED.get(key):
        kernel[grid](*all_)
    else:
        _COMPILED[key] = _verified[grid](*all_, num_warps=WARPS)
