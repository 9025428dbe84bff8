"""Find the earlier places in a request that end as the draft does now, and what followed them."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels.common import await_inputs, launch_options
from rdk.kernels.context import LONGEST, MATCHES, WINDOW, Context, Matches


@triton.jit
def _token(
    place: tl.tensor,
    text: tl.tensor,
    branch: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    wrap: tl.tensor,
) -> tl.tensor:
    """The request's text, and after it the row's branch. Before `first` there is nothing."""
    where = tl.where(place < length, text + (place & wrap), branch + (place - length))
    return tl.load(where, place >= first, -1)


@triton.jit(do_not_specialize=["width", "depth", "each"])
def _match(
    tokens: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    branches: tl.tensor,
    ids: tl.tensor,
    evidence: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    each: tl.tensor,
    WINDOW: tl.constexpr,
    LONGEST: tl.constexpr,
    MATCHES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = tl.program_id(0)
    slot = tl.load(slots + row // each).to(tl.int64)
    length = tl.load(lengths + slot).to(tl.int32)
    text, branch, end = tokens + slot * width, branches + row * depth, length + depth
    start, wrap = end - WINDOW, width - 1
    first = tl.maximum(start, 0)

    column = tl.arange(0, WINDOW)
    follower = _token(start + column, text, branch, length, first, wrap)
    running = follower >= 0
    matched = tl.zeros((WINDOW,), tl.int32)
    for back in range(1, LONGEST + 1):
        latest = _token(end - back, text, branch, length, first, wrap)
        earlier = _token(start + column - back, text, branch, length, first, wrap)
        running &= (earlier == latest) & (latest >= 0)
        matched += running.to(tl.int32)

    keys = tl.where(matched > 0, matched * WINDOW + column, 0)
    best = tl.max(keys, 0)
    # One sum counts both all matches and, in its upper half, the longest ones.
    votes = tl.where(matched > 0, tl.where(matched == best // WINDOW, 0x10001, 1), 0)
    everyone = tl.maximum(tl.sum(votes, 0), 0x10001)
    pick = tl.arange(0, MATCHES)
    found, sizes, won = tl.full((MATCHES,), -1, tl.int32), pick * 0 + 1, pick * 0
    for i in range(MATCHES):
        best = tl.max(keys, 0)
        token = _token(start + best % WINDOW, text, branch, length, first, wrap)
        same = follower == token
        keys = tl.where(same, 0, keys)
        here = (pick == i) & (best > 0)
        found = tl.where(here, token, found)
        sizes = tl.where(here, best // WINDOW, sizes)
        won = tl.where(here, tl.sum(tl.where(same, votes, 0), 0), won)

    cell = row * MATCHES + pick
    share = tl.where(found >= 0, (won & 0xFFFF) / (everyone & 0xFFFF), 1.0)
    tl.store(ids + cell, found)
    tl.store(evidence + 3 * cell, tl.log(sizes.to(tl.float32)))
    tl.store(evidence + 3 * cell + 1, (won >> 16) / (everyone >> 16))
    tl.store(evidence + 3 * cell + 2, tl.log(share))


def match(context: Context, rows: int) -> Matches:
    """As `reference.match`."""
    tokens, each = context.tokens, context.rows_each(rows)
    branch = tokens if context.branch is None else context.branch.contiguous()
    if (tokens.dtype, branch.dtype) != (torch.int32, torch.int32) or not tokens.is_contiguous():
        raise ValueError("a context's tokens must be contiguous int32")
    ids = torch.empty(rows, MATCHES, dtype=torch.long, device=tokens.device)
    evidence = torch.empty(rows, MATCHES, 3, dtype=torch.float32, device=tokens.device)
    with torch.cuda.device_of(tokens):
        _match[(rows,)](
            *(tokens, context.lengths.contiguous(), context.slots.contiguous(), branch),
            *(ids, evidence, tokens.shape[1], context.depth, each),
            WINDOW=WINDOW,
            LONGEST=LONGEST,
            MATCHES=MATCHES,
            num_warps=16,
            **launch_options(tokens.device),
        )
    return Matches(ids, evidence)


@contextmanager
def matching(context: Context, rows: int) -> Iterator[Matches]:
    """Matching needs no hidden state, so it runs on a second stream, beside the block's kernels.

    The matches are ready after the block. A CUDA graph captures the two streams as two branches.
    """
    device = context.tokens.device
    streams = torch.get_device_module(device)
    main, second = streams.current_stream(device), _second_stream(device)
    second.wait_stream(main)
    with streams.stream(second):
        matches = match(context, rows)
    try:
        yield matches
    finally:
        main.wait_stream(second)


@functools.cache
def _second_stream(device: torch.device) -> Any:
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return torch.get_device_module(device).Stream(priority=-1)


@triton.jit(do_not_specialize=["depth", "each", "first"])
def _grow(
    branches: tl.tensor,
    tokens: tl.tensor,
    picks: tl.tensor,
    grown: tl.tensor,
    depth: tl.tensor,
    each: tl.tensor,
    first: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    row, step = tl.program_id(0), tl.arange(0, 64)
    await_inputs(OVERLAP)
    parent = row - row % each + (tl.load(picks + row, each > 1, first) - first) // each
    branch = tl.load(branches + parent * depth + step, step < depth, 0)
    branch = tl.where(step < depth, branch, tl.load(tokens + row).to(tl.int32))
    tl.store(grown + row * (depth + 1) + step, branch, step <= depth)


def grow(branch: Tensor | None, tokens: Tensor, picks: Tensor | None, first: int = 0) -> Tensor:
    """As `reference.grow`, in one launch, for up to 64 steps."""
    depth, each = 0 if branch is None else branch.shape[1], 1 if picks is None else picks.shape[1]
    grown = torch.empty(len(tokens), depth + 1, dtype=torch.int32, device=tokens.device)
    inputs = (grown if branch is None else branch, tokens, tokens if picks is None else picks)
    with torch.cuda.device_of(tokens):
        _grow[(len(tokens),)](
            *(tensor.contiguous() for tensor in inputs),
            *(grown, depth, each, first),
            num_warps=1,
            **launch_options(tokens.device),
        )
    return grown
