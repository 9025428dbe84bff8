"""Weigh the matched tokens' evidence against the drafter's logits, and take the top token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels import context as contexts
from rdk.kernels.common import await_inputs, launch_options, power_of_two, sort_key
from rdk.kernels.context import Boosted, Context
from rdk.kernels.match import (
    LONGEST,
    MATCHES,
    SHORT,
    UNSPECIALISED,
    WARPS,
    WINDOW,
    arguments,
    depth_of,
    find,
    match_keys,
    propose,
    text_of,
    tokens_at,
)

FLOOR = tl.constexpr(contexts.FLOOR)


@triton.jit
def _scored(rows: tl.tuple, row: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    columns = tl.arange(0, power_of_two(WIDTH))
    values = tl.load(rows[0] + row * WIDTH + columns, columns < WIDTH, -float("inf"))
    return values, tl.load(rows[1] + row * WIDTH + columns, columns < WIDTH, 0).to(tl.int32)


@triton.jit
def _mix(
    scored: tl.tuple, matches: tl.tuple, rows: tl.tuple, row: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Store a row of `reference.mix` and its top token, and return that."""
    foreign, numbers, new_logits, new_ids, top_ids = rows[2:]
    logits, ids = new_logits + row * (WIDTH + MATCHES), new_ids + row * (WIDTH + MATCHES)
    values, tokens = scored
    found, size, longest, share = matches
    columns, pick = tl.arange(0, values.shape[0]), tl.arange(0, MATCHES)
    is_foreign = tl.load(foreign + found, found >= 0, 0)
    scale, base = tl.load(numbers), tl.load(numbers + 1)
    by_size, by_longest, by_share = tl.load(numbers + 2), tl.load(numbers + 3), tl.load(numbers + 4)
    by_foreign, by_own, by_both = tl.load(numbers + 5), tl.load(numbers + 6), tl.load(numbers + 7)

    values -= _highest(values)
    values -= tl.log(tl.sum(tl.exp(values), 0))
    own = tl.full((MATCHES,), FLOOR, tl.float32)
    for i in tl.static_range(MATCHES):
        token = tl.max(tl.where(pick == i, found, -1), 0)
        if token >= 0:
            own = tl.where(pick == i, _highest(tl.where(tokens == token, values, FLOOR)), own)
            values = tl.where(tokens == token, -float("inf"), values)
    own = tl.maximum(own, FLOOR)
    bonus = base + by_size * size + by_longest * longest + by_share * share
    raised = own + bonus + by_foreign * is_foreign + own * (by_own + by_both * size)
    raised = tl.where(found >= 0, raised * scale, -float("inf"))
    values *= scale

    tl.store(logits + columns, values, columns < WIDTH)
    tl.store(ids + columns, tokens, columns < WIDTH)
    tl.store(logits + WIDTH + pick, raised)
    tl.store(ids + WIDTH + pick, tl.maximum(found, 0))
    top, top_raised = _highest(values), _highest(raised)
    best = tl.min(tl.where(values == top, tokens, 2**30), 0)
    best_raised = tl.min(tl.where(raised == top_raised, found, 2**30), 0)
    best = tl.where(top_raised > top, best_raised, best)
    tl.store(top_ids + row, best)
    return best


@triton.jit
def _highest(x: tl.tensor) -> tl.tensor:
    return sort_key(tl.max(sort_key(x), 0)).to(tl.float32, bitcast=True)


@triton.jit
def _in_turn(
    text: tl.tuple,
    end: tl.tensor,
    line: tl.tensor,
    rows: tl.tuple,
    first: tl.tensor,
    SPAN: tl.constexpr,
    STEPS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A block's steps. From one `line` of its text, a window takes no arithmetic to load."""
    window = tl.arange(0, SPAN)
    keys, followers = match_keys(text, end, SPAN), tokens_at(text, end - SPAN + window)
    await_inputs(OVERLAP)

    tl.store(line + window, followers)
    for step in range(STEPS):
        scored = _scored(rows, first + step, WIDTH)
        best = _mix(scored, propose(text, end + step, followers, keys), rows, first + step, WIDTH)
        # The window moves on by one, so each column goes on with its own match, or ends it.
        tl.store(line + SPAN + step, best)
        longest = tl.minimum(window, LONGEST) * SPAN + window
        keys = tl.where(followers == best, tl.minimum(keys + SPAN, longest), window)
        tl.debug_barrier()
        followers = tl.load(line + step + 1 + window)


@triton.jit(**UNSPECIALISED)
def _boost(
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
    logits: tl.tensor,
    ids: tl.tensor,
    foreign: tl.tensor,
    numbers: tl.tensor,
    new_logits: tl.tensor,
    new_ids: tl.tensor,
    top_ids: tl.tensor,
    lines: tl.tensor | None,
    STEPS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one row, or a block's `STEPS` in turn. Their top tokens are its branch."""
    first = tl.program_id(0) * STEPS
    branch = top_ids + first if STEPS > 1 else branches + first * stride
    slot = tl.load(slots + first // each)
    text = text_of(
        tokens, lengths + tl.where(by_slot > 0, slot, first // each), slot, branch, width
    )
    end = text[2] + depth_of(drafted, depth)
    rows = logits, ids, foreign, numbers, new_logits, new_ids, top_ids
    if STEPS == 1:
        matches = find(text, end)
        await_inputs(OVERLAP)  # matching needs no logits, so it runs beside the kernel before it
        _mix(_scored(rows, first, WIDTH), matches, rows, first, WIDTH)
    else:
        line = lines + tl.program_id(0).to(tl.int64) * (WINDOW + STEPS)
        if end + STEPS <= SHORT:
            _in_turn(text, end, line, rows, first, SHORT, STEPS, WIDTH, OVERLAP)
        else:
            _in_turn(text, end, line, rows, first, WINDOW, STEPS, WIDTH, OVERLAP)


def boost(
    logits: Tensor, ids: Tensor, context: Context, foreign: Tensor, numbers: Tensor
) -> Boosted:
    """As `reference.boost`. The kernel just before this one must not write to the context."""
    rows, width = logits.shape
    steps = context.rows_each(rows) if context.is_block else 1
    wider = rows, width + contexts.MATCHES
    boosted = Boosted(logits.new_empty(wider), ids.new_empty(wider), ids.new_empty(rows))
    lines = context.tokens.new_empty(rows // steps, contexts.WINDOW + steps) if steps > 1 else None
    with torch.cuda.device_of(logits):
        _boost[(rows // steps,)](
            *arguments(context, rows),
            *(logits.contiguous(), ids.contiguous(), foreign, numbers, *boosted, lines),
            STEPS=steps,
            WIDTH=width,
            num_warps=WARPS,
            **launch_options(logits.device),
        )
    return boosted
