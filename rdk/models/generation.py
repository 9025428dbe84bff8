"""Batched generation that keeps the model's hidden states, so that no second pass is needed."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rdk.models.attention import reserved_cache
from rdk.models.causal import CausalLM


@dataclass(frozen=True)
class Answer:
    tokens: Tensor  # [N], the stop token included
    hidden: Tensor  # [P + N - 1, d], the states at the prompt and at all but the last token


def generate(
    lm: CausalLM,
    prompts: Sequence[Tensor],
    *,
    max_new_tokens: int,
    stop_ids: Collection[int],
    choose: Callable[[Tensor], Tensor],
    on_step: Callable[[int], None] = lambda tokens: None,
) -> list[Answer]:
    """Answer the prompts together. `choose` takes [B, V] logits to [B] ids."""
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
        hidden = lm.model.base_model(
            ids,
            attention_mask=mask[:, :end],
            position_ids=positions[:, end - ids.shape[1] : end],
            past_key_values=cache,
            use_cache=True,
        ).last_hidden_state
        ids = choose(lm.logits(hidden[:, -1]))[:, None]
        states.append(hidden)
        chosen.append(ids)
        lengths += running
        on_step(int(running.sum()))
        running &= ~torch.isin(ids[:, 0], stops)
        if not running.any():
            break

    rows = zip(prompts, lengths.tolist(), torch.cat(chosen, 1).cpu(), torch.cat(states, 1), strict=True)
    return [
        Answer(tokens[:length], hidden[width - len(prompt) : width + length - 1])
        for prompt, length, tokens, hidden in rows
    ]


def sampler(temperature: float, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
    def sample(logits: Tensor) -> Tensor:
        # One uniform a row: torch.multinomial draws one for every token of the vocabulary.
        mass = (logits / temperature).softmax(-1).cumsum(-1)
        draw = torch.rand(len(mass), 1, generator=generator).to(mass.device)
        return torch.searchsorted(mass, draw * mass[:, -1:])[:, 0]

    return sample


def _pad_left(sequences: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(sequences), batch_first=True, padding_side="left")
