"""EAGLE (arXiv 2401.15077): decoder layers that continue the target's hidden states."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from rdk.drafters.drafter import DEPTHS, StepDrafter
from rdk.drafters.layers import (
    check_layers,
    check_made_for,
    decoder_stack,
    fill,
    layer_settings,
    settings_of,
)
from rdk.drafters.small import SmallDrafter
from rdk.logit_transform import LogitTransform
from rdk.models.attention import cache_keyword, without_cudnn
from rdk.models.causal import CausalLM, States
from rdk.models.checkpoint import Checkpoint
from rdk.models.packed import bytes_per_weight
from rdk.models.source import ModelSource
from rdk.output_layer import OutputLayer
from rdk.quantised import Weight


class EagleNetwork(nn.Module):
    """`fc` on [embedding, state], then the layers, without the first input norm or a last norm."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.body = decoder_stack(config)
        self.body.layers[0].input_layernorm = nn.Identity()
        self._cache_keyword = cache_keyword(self.body)
        self.fc = nn.Linear(2 * config["hidden_size"], config["hidden_size"])

    def forward(
        self, embedded: Tensor, previous: Tensor, positions: Tensor, mask: Tensor, cache: Any
    ) -> States:
        """[B, T, d] tokens and the states before them, to the states after them."""
        hidden = self.body(
            inputs_embeds=self.fc(torch.cat([embedded, previous], -1)),
            position_ids=positions,
            attention_mask=mask,
            **{self._cache_keyword: cache},
        ).last_hidden_state
        return States(hidden, hidden)


class EagleDrafter(StepDrafter):
    """Borrows the target's embedding, as SGLang does, whatever the checkpoint holds."""

    def __init__(self, checkpoint: Checkpoint, target: CausalLM) -> None:
        self.embed = target.model.get_input_embeddings()
        weights = checkpoint.weights(target.dtype)
        self.body, output = self.assemble(checkpoint, weights, target)
        fill(self.body, weights, checkpoint.name, target)
        self.bytes_per_weight = bytes_per_weight(weights)
        # SGLang takes the cap from the draft's own config, and scales no EAGLE logits.
        cap = checkpoint.config.get("final_logit_softcapping") or None
        self.output = replace(output, transform=LogitTransform(cap=cap))

    def assemble(
        self, checkpoint: Checkpoint, weights: Mapping[str, Weight], target: CausalLM
    ) -> tuple[nn.Module, OutputLayer]:
        return EagleNetwork(layer_settings(checkpoint)), target.output_layer()

    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        """Many name their target's architecture, so the weights of shallow models decide."""
        config, name = checkpoint.config, checkpoint.architecture
        shallow = (config.get("num_hidden_layers") or 99) <= 4
        plain = shallow and SmallDrafter.recognises(checkpoint)
        marks = {"fc.weight", "fc.weight_packed", "fc.qweight", "layers.0.hidden_norm.weight"}
        return "eagle" in name.lower() or (plain and bool(marks & checkpoint.tensors.keys()))

    @staticmethod
    def check(checkpoint: Checkpoint, target: ModelSource) -> None:
        check_layers(checkpoint, settings_of(checkpoint))
        check_made_for(checkpoint.name, checkpoint.config, target, "hidden_size", "vocab_size")

    def states(
        self,
        sequences: Sequence[Tensor],
        features: Sequence[Tensor],
        depths: int = DEPTHS,
        since: int = 0,
    ) -> list[Tensor]:
        ids = pad_sequence(list(sequences), batch_first=True).to(features[0].device)
        hidden = unroll(
            self.body, self.embed(ids), pad_sequence(list(features), True), depths, since
        )
        for depth, states in enumerate(hidden, 1):
            states[:, : max(depth, since + depth - 1)] = torch.nan
        return [hidden[:, row, : len(sequence)] for row, sequence in enumerate(sequences)]

    @without_cudnn
    def step(
        self, ids: Tensor, previous: Tensor, positions: Tensor, mask: Tensor, cache: Any
    ) -> States:
        states: States = self.body(self.embed(ids), previous, positions, mask, cache)
        return states


@without_cudnn
def unroll(
    network: nn.Module, embedded: Tensor, features: Tensor, depths: int, since: int = 0
) -> Tensor:
    """Draft a chain from every position at once: [B, T, d] to [depths, B, T, d].

    Each pass goes one step deeper. A draft at t sees the first pass up to where its chain began,
    and in each later pass the one step of its own chain. Later passes begin at `since`.
    """
    positions = torch.arange(embedded.shape[1], device=embedded.device)
    cache, start = DynamicCache(), 0
    hidden = []
    for depth in range(depths):
        back = positions[start:, None] - positions  # [query, key]
        # Position 0 has no state before it, so an engine never feeds it to the drafter.
        context, own = (back >= depth) & (positions > 0), back[:, start:]
        mask = torch.cat([context, *(own == step for step in reversed(range(depth)))], 1)
        mask[:, -len(own) :] |= own == 0
        places = positions[None, start:], mask[None, None]
        states = network(embedded[:, start:], features.roll(1, 1), *places, cache)
        hidden.append(nn.functional.pad(states.hidden, (0, 0, start, 0)))
        features, start = states.features[:, since - start :], since
    return torch.stack(hidden)
