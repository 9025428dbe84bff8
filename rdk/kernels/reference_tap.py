"""The tap's two kernels in plain torch. Nothing here waits for an accelerator."""

import torch
from torch import Tensor

from rdk.kernels import reference
from rdk.kernels.context import Context, History
from rdk.kernels.samples import (
    ACCEPTED,
    FILLED,
    FIRST_STEPS,
    FOREIGN,
    LATER_STEPS,
    LENGTH_SHIFT,
    NOTED,
    REQUEST_SHIFT,
    Samples,
)


def hashed(tokens: Tensor) -> Tensor:
    """The terms of a branch's hash, for [M, depth] tokens. That of -1 is 0."""
    step = torch.arange(tokens.shape[1], device=tokens.device)
    return (tokens.long() + 1) * ((step + 1) * (step + 7919) * 401 + 1)


def note(samples: Samples, history: History, context: Context, hidden: Tensor) -> None:
    """Keep some of a draft step's [M, d] states, while there is room."""
    tally, each, depth = samples.tally, context.rows_each(len(hidden)), context.depth
    rows = torch.arange(min(NOTED, len(hidden)), device=hidden.device)
    if len(hidden) > NOTED:
        rows = (rows + (tally[FIRST_STEPS] + tally[LATER_STEPS]) * NOTED) % len(hidden)
    tally[FIRST_STEPS] += depth == 0
    tally[LATER_STEPS] += (depth > 0) | context.is_block

    slots = context.slots.long()[rows // each]
    is_real = history.requests[slots] > 0
    cells = (tally[FILLED] + is_real.cumsum(0) - 1).where(is_real, samples.size)
    cells = cells.clamp(max=samples.size)
    samples.states[cells] = hidden[rows].to(samples.states.dtype)
    samples.keys[cells] = _keys(history, slots) + (rows % each if context.is_block else depth)
    samples.branches.index_fill_(0, cells, 0)
    if (branch := context.branch) is not None:
        is_drafted = torch.arange(branch.shape[1], device=branch.device) < depth
        samples.branches[cells] = (hashed(branch[rows]) * is_drafted).sum(1)
    samples.ids.index_fill_(0, cells, -1)
    tally[FILLED] += (cells < samples.size).sum()


def verified(
    samples: Samples,
    history: History,
    slots: Tensor,
    tokens: Tensor,
    counts: Tensor,
    foreign: Tensor,
    labels: bool,
) -> None:
    """Extend the history by the first `counts` of the [B, n] `tokens`, and count the drafts among
    them. With `labels`, give those tokens to the states that were drafting for them."""
    slots, steps = slots.long(), torch.arange(tokens.shape[1], device=tokens.device)
    real = counts.where(history.requests[slots] > 0, 0)[:, None]
    is_draft = steps < real - 1
    samples.tally[ACCEPTED] += is_draft.sum()
    samples.tally[FOREIGN] += (foreign[tokens.where(is_draft, 0)] * is_draft).sum()
    if labels:
        _label(samples, history, slots, tokens.where(steps < real, -1))
    history.extend(slots, tokens, counts)


def _label(samples: Samples, history: History, slots: Tensor, tokens: Tensor) -> None:
    depths, last = samples.keys - _keys(history, slots)[:, None], tokens.shape[1] - 1
    is_near, rows = ((depths >= 0) & (depths <= last)).max(0)
    depths, terms = depths.gather(0, rows[None])[0].clamp(0, last), hashed(tokens)
    ids, branches = tokens[rows, depths], (terms.cumsum(1) - terms)[rows, depths]
    found = is_near & (ids >= 0) & ((samples.branches == 0) | (samples.branches == branches))
    found &= torch.arange(len(found), device=found.device) < samples.tally[FILLED]
    cells = found.byte().argsort(descending=True, stable=True)
    cells = cells[: int(found.sum()) if found.is_cpu else NOTED * min(last + 1, 8)]
    rows, depths = rows[cells], depths[cells]
    matches = reference.match(
        history.context(slots[rows], tokens[rows], depths[:, None]), len(rows)
    )
    places = cells.where(found[cells], samples.size)
    samples.ids[places] = ids[cells].int()
    samples.matches[places], samples.evidence[places] = matches


def _keys(history: History, slots: Tensor) -> Tensor:
    return (history.requests[slots] << REQUEST_SHIFT) + (history.lengths[slots] << LENGTH_SHIFT)
