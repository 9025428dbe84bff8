"""Step 4: softmax over the scored tokens and their top k, or else the top token alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdk.kernels.common import SURE, await_inputs, launch_options, sort_key, take_best


@triton.jit
def _finish(
    logits: tl.tensor,
    ids: tl.tensor,
    top_probs: tl.tensor,
    top_ids: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns, place = tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)
    await_inputs(OVERLAP)

    values = tl.load(logits + row * WIDTH + columns, columns < WIDTH, -float("inf"))
    highest = tl.max(values, 0)
    mass = tl.sum(tl.exp(values - highest), 0)
    keys = sort_key(values)
    chosen = tl.zeros((BLOCK_K,), tl.int32)
    for i in range(K):
        _, column, keys = take_best(keys, columns)
        chosen = tl.where(place == i, column, chosen)

    probs = tl.exp(tl.load(logits + row * WIDTH + chosen) - highest) / mass
    tl.store(top_probs + row * K + place, tl.minimum(probs, SURE), place < K)
    tl.store(top_ids + row * K + place, tl.load(ids + row * WIDTH + chosen), place < K)


@triton.jit
def _argmax(
    logits: tl.tensor,
    ids: tl.tensor,
    top_ids: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    await_inputs(OVERLAP)

    values = tl.load(logits + row * WIDTH + columns, columns < WIDTH, -float("inf"))
    _, column, _ = take_best(sort_key(values), columns)
    tl.store(top_ids + row, tl.load(ids + row * WIDTH + column))


def tiles(width: int) -> dict[str, int]:
    return dict(num_warps=1 if width <= 1024 else 4)


def _checked(logits: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    typed = (logits.dtype, ids.dtype) == (torch.float32, torch.long)
    if not typed or ids.shape != logits.shape or k > logits.shape[1]:
        raise ValueError(f"cannot take the top {k} of {logits.dtype} {logits.shape}, {ids.shape}")
    return logits.contiguous(), ids.contiguous()


def argmax(logits: Tensor, ids: Tensor) -> Tensor:
    (rows, width), top_ids = logits.shape, ids.new_empty(len(ids))
    _argmax[(rows,)](
        *_checked(logits, ids, 1),
        top_ids,
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
        **tiles(width),
        **launch_options(logits.device),
    )
    return top_ids


def finish(logits: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    (rows, width), (logits, ids) = logits.shape, _checked(logits, ids, k)
    top_probs = torch.empty(rows, k, dtype=torch.float32, device=logits.device)
    top_ids = torch.empty(rows, k, dtype=torch.long, device=logits.device)
    _finish[(rows,)](
        *(logits, ids, top_probs, top_ids),
        K=k,
        WIDTH=width,
        BLOCK_K=triton.next_power_of_2(k),
        BLOCK=triton.next_power_of_2(width),
        **tiles(width),
        **launch_options(logits.device),
    )
    return top_probs, top_ids
