"""Batched generation that keeps the model's hidden states, so that no second pass is needed."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rdk.models.attention import reserved_cache
from rdk.models.causal import CausalLM, States


def generate(
    lm: CausalLM,
    prompts: Sequence[Tensor],
    *,
    max_new_tokens: int,
    stop_ids: Collection[int],
    choose: Callable[[Tensor], Tensor],
    on_step: Callable[[int], None] = lambda tokens: None,
) -> list[tuple[Tensor, States]]:
    """Answer the prompts together. `choose` takes [B, V] logits to [B] ids.

    Gives each answer, its stop token included, and the states up to its last token but one.
    In all, `on_step` is told of the prompts' tokens, and of `max_new_tokens` for each.
    """
    ids = _pad_left(prompts).to(lm.device)
    width = ids.shape[1]
    mask = _pad_left([torch.ones(len(p) + max_new_tokens, dtype=torch.long) for p in prompts])
    mask = mask.to(lm.device)
    positions = (mask.cumsum(1) - 1).clamp(0, lm.context - 1)
    cache = reserved_cache(lm.config, mask.shape[1])
    stops = torch.tensor(list(stop_ids), dtype=torch.long, device=lm.device)
    running = torch.ones(len(prompts), dtype=torch.bool, device=lm.device)
    lengths = torch.zeros(len(prompts), dtype=torch.long, device=lm.device)
    states, chosen = [], []

    for end in range(width, width + max_new_tokens):
        with lm.reporting(sum(map(len, prompts)), on_step) if end == width else nullcontext():
            step = lm.forward(
                ids,
                cache,
                attention_mask=mask[:, :end],
                position_ids=positions[:, end - ids.shape[1] : end],
            )
        ids = choose(lm.logits(step.hidden[:, -1]))[:, None]
        states.append(step)
        chosen.append(ids)
        lengths += running
        on_step(len(prompts))
        running &= ~torch.isin(ids[:, 0], stops)
        if not running.any():
            on_step(len(prompts) * (width + max_new_tokens - end - 1))
            break

    tokens, joined = torch.cat(chosen, 1).cpu(), States.join(states)
    return [
        (tokens[row, :length], joined[row, width - len(prompts[row]) : width + length - 1])
        for row, length in enumerate(lengths.tolist())
    ]


def cache_tokens(lm: CausalLM) -> int:
    """How many positions of KV cache fit: in 1.5 GiB, or in a quarter of what a GPU has left."""
    config = lm.config
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    width *= getattr(config, "num_key_value_heads", None) or heads
    per_token = 2 * config.num_hidden_layers * width * lm.model.dtype.itemsize
    room = 3 << 29
    if lm.device.type == "cuda":
        # Not the free memory, which varies: a resumed run must make the same batches.
        held = sum(p.nbytes for p in lm.model.parameters() if p.device == lm.device)
        room = (torch.cuda.get_device_properties(lm.device).total_memory - held) // 4
        # A small model's step is bound by launches, so one wide batch costs no more than a narrow.
        return min(int(room // per_token), 1 << 20)
    return min(int(room // per_token), 1 << 17)


def _pad_left(sequences: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(sequences), batch_first=True, padding_side="left")


def batch_tokens(device: torch.device) -> int:
    """How many positions go through a model in one forward pass."""
    return 1024 if device.type == "cpu" else 16384
