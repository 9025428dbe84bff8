"""Find the earlier places in a request that end as the draft does now, and what followed them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels import context as contexts
from rdk.kernels.common import await_inputs, launch_options
from rdk.kernels.context import Context, Matches

WINDOW = tl.constexpr(contexts.WINDOW)
SHORT = tl.constexpr(2048)  # tokens. Most texts have no more, and take a quarter of the work
LONGEST = tl.constexpr(contexts.LONGEST)
MATCHES = tl.constexpr(contexts.MATCHES)
WARPS = 16  # for a program that holds a whole window
# Of a kernel that takes `arguments`. An engine's batches must never cause a new compilation.
UNSPECIALISED: dict[str, Any] = dict(
    do_not_specialize=["width", "stride", "depth", "each", "by_slot"],
    do_not_specialize_on_alignment=["slots", "branches"],
)


def arguments(context: Context, rows: int) -> tuple[Any, ...]:
    """tokens, lengths, slots, branches, drafted, width, stride, depth, each and by_slot."""
    tokens, branch = context.tokens, context.branch
    if tokens.dtype != torch.int32 or not tokens.is_contiguous():
        raise ValueError("a context's tokens must be contiguous int32")
    sizes = (0, 0) if branch is None else (branch.stride(0), branch.shape[1])
    branches = tokens if branch is None else branch
    lengths = context.lengths if context.ends is None else context.ends
    tensors = tokens, lengths.contiguous(), context.slots.contiguous(), branches, context.drafted
    return *tensors, tokens.shape[1], *sizes, context.rows_each(rows), int(context.ends is None)


@triton.jit
def text_of(
    tokens: tl.tensor, length_at: tl.tensor, slot: tl.tensor, branch: tl.tensor, width: tl.tensor
) -> tl.tuple:
    """A request's tokens, and after them a `branch` of int32 or int64."""
    length = tl.load(length_at, slot >= 0, 0).to(tl.int32)
    words: tl.constexpr = branch.dtype.element_ty.primitive_bitwidth // 32
    low_words = branch.to(tl.pointer_type(tl.int32), bitcast=True)
    return tokens + slot.to(tl.int64) * width, low_words, length, width - 1, words


@triton.jit
def tokens_at(text: tl.tuple, place: tl.tensor) -> tl.tensor:
    """Before the text's start there is -1."""
    own, branch, length, wrap, words = text
    where = tl.where(place < length, own + (place & wrap), branch + (place - length) * words)
    return tl.load(where, place >= 0, -1)


@triton.jit
def match_keys(text: tl.tuple, end: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """For each column of the `SPAN` before `end`: how many tokens before it are the latest ones,
    times `SPAN`, plus the column. The highest is the longest match, and the most recent."""
    column = tl.arange(0, SPAN)
    running, keys = column >= 0, column
    for back in range(1, LONGEST + 1):
        latest = tokens_at(text, end - back)
        earlier = tokens_at(text, tl.where(column >= back, end - SPAN + column - back, -1))
        running &= earlier == tl.where(latest >= 0, latest, -(2**31))
        keys += tl.where(running, SPAN, 0)
    return keys


@triton.jit
def propose(text: tl.tuple, end: tl.tensor, followers: tl.tensor, keys: tl.tensor) -> tl.tuple:
    """A row of `Matches`: its ids, and the three columns of its evidence.

    Every reduction is over one axis of integers, which takes a warp one instruction.
    """
    SPAN: tl.constexpr = keys.shape[0]
    keys = tl.where(followers >= 0, keys, 0)
    best = tl.max(keys, 0)
    pick = tl.arange(0, MATCHES)
    found, sizes, won = tl.full((MATCHES,), -1, tl.int32), pick * 0 + 1, pick * 0
    everyone = 0x10001
    if best >= SPAN:
        # One sum counts both all matches and, in its upper half, the longest ones.
        votes = tl.where(keys >= SPAN, tl.where(keys >= (best & -SPAN), 0x10001, 1), 0)
        everyone = tl.sum(votes, 0)
        for i in tl.static_range(MATCHES):
            if best >= SPAN:
                token = tokens_at(text, end - SPAN + (best & (SPAN - 1)))
                found = tl.where(pick == i, token, found)
                sizes = tl.where(pick == i, best // SPAN, sizes)
                won = tl.where(pick == i, tl.sum(tl.where(followers == token, votes, 0), 0), won)
                if i < MATCHES - 1:
                    keys = tl.where(followers == token, 0, keys)
                    best = tl.max(keys, 0)
    share = tl.where(found >= 0, (won & 0xFFFF) / (everyone & 0xFFFF), 1.0)
    return found, tl.log(sizes.to(tl.float32)), (won >> 16) / (everyone >> 16), tl.log(share)


@triton.jit
def _find_within(text: tl.tuple, end: tl.tensor, SPAN: tl.constexpr) -> tl.tuple:
    followers = tokens_at(text, end - SPAN + tl.arange(0, SPAN))
    return propose(text, end, followers, match_keys(text, end, SPAN))


@triton.jit
def find(text: tl.tuple, end: tl.tensor) -> tl.tuple:
    """`propose`, for the text up to `end`."""
    if end <= SHORT:
        found, size, longest, share = _find_within(text, end, SHORT)
    else:
        found, size, longest, share = _find_within(text, end, WINDOW)
    return found, size, longest, share


@triton.jit
def store_matches(
    text: tl.tuple, end: tl.tensor, ids: tl.tensor, evidence: tl.tensor, row: tl.tensor
) -> None:
    found, size, longest, share = find(text, end)
    cell = row * MATCHES + tl.arange(0, MATCHES)
    tl.store(ids + cell, found)
    tl.store(evidence + 3 * cell, size)
    tl.store(evidence + 3 * cell + 1, longest)
    tl.store(evidence + 3 * cell + 2, share)


@triton.jit(**UNSPECIALISED)
def _match(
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
    ids: tl.tensor,
    evidence: tl.tensor,
) -> None:
    row = tl.program_id(0)
    slot = tl.load(slots + row // each)
    length_at = lengths + tl.where(by_slot > 0, slot, row // each)
    text = text_of(tokens, length_at, slot, branches + row * stride, width)
    store_matches(text, text[2] + depth_of(drafted, depth), ids, evidence, row)


@triton.jit
def depth_of(drafted: tl.tensor | None, depth: tl.tensor) -> tl.tensor:
    return depth if drafted is None else tl.minimum(tl.load(drafted).to(tl.int32), depth)


def match(context: Context, rows: int) -> Matches:
    """As `reference.match`."""
    device = context.tokens.device
    ids = torch.empty(rows, contexts.MATCHES, dtype=torch.long, device=device)
    evidence = torch.empty(*ids.shape, 3, dtype=torch.float32, device=device)
    with torch.cuda.device_of(ids):
        _match[(rows,)](*arguments(context, rows), ids, evidence, num_warps=WARPS)
    return Matches(ids, evidence)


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
