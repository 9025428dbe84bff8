"""EAGLE (arXiv 2401.15077): decoder layers that continue the target's hidden states."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, DynamicCache

from rdk.drafters.drafter import DEPTHS, Drafter
from rdk.drafters.small import SmallDrafter
from rdk.errors import RdkError
from rdk.linear import use_in
from rdk.logit_transform import LogitTransform
from rdk.models.attention import without_cudnn
from rdk.models.causal import CausalLM, States
from rdk.models.checkpoint import Checkpoint
from rdk.models.source import ModelSource
from rdk.output_layer import OutputLayer

FAMILIES = ("llama", "qwen2", "qwen3")


class EagleNetwork(nn.Module):
    """`fc` on [embedding, state], then the layers, without the first input norm or a last norm."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.body = decoder_stack(config)
        self.body.layers[0].input_layernorm = nn.Identity()
        self.fc = nn.Linear(2 * config["hidden_size"], config["hidden_size"])

    def forward(
        self, embedded: Tensor, previous: Tensor, positions: Tensor, mask: Tensor, cache: Any
    ) -> States:
        """[B, T, d] tokens and the states before them, to the states after them."""
        hidden = self.body(
            inputs_embeds=self.fc(torch.cat([embedded, previous], -1)),
            position_ids=positions,
            attention_mask=mask,
            past_key_values=cache,
        ).last_hidden_state
        return States(hidden, hidden)


class EagleDrafter(Drafter):
    """Borrows the target's embedding, as SGLang does, whatever the checkpoint holds."""

    def __init__(self, checkpoint: Checkpoint, target: CausalLM) -> None:
        self.embed = target.model.get_input_embeddings()
        network, output = self.assemble(checkpoint, target)
        _fill(network, checkpoint.tensors, checkpoint.name)
        # Parameters only: rounding the rotary frequencies would shift every position.
        for parameter in network.to(target.device).parameters():
            parameter.data = parameter.data.to(target.model.dtype)
        use_in(network)
        self.body = network.eval().requires_grad_(False)
        # SGLang takes the cap from the draft's own config, and scales no EAGLE logits.
        cap = checkpoint.config.get("final_logit_softcapping") or None
        self.output = replace(output, transform=LogitTransform(cap=cap))

    def assemble(self, checkpoint: Checkpoint, target: CausalLM) -> tuple[nn.Module, OutputLayer]:
        return EagleNetwork(checkpoint.config), target.output_layer()

    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        """Many name their target's architecture, so the weights of shallow models decide."""
        config, name = checkpoint.config, checkpoint.architecture
        shallow = (config.get("num_hidden_layers") or 99) <= 4
        plain = shallow and SmallDrafter.recognises(checkpoint)
        return "eagle" in name.lower() or (plain and "fc.weight" in checkpoint.tensors)

    @staticmethod
    def check(checkpoint: Checkpoint, target: ModelSource) -> None:
        check_made_for(checkpoint.name, checkpoint.config, target, "hidden_size", "vocab_size")

    def states(
        self, sequences: Sequence[Tensor], features: Sequence[Tensor], depths: int = DEPTHS
    ) -> list[Tensor]:
        ids = pad_sequence(list(sequences), batch_first=True).to(features[0].device)
        hidden = unroll(self.body, self.embed(ids), pad_sequence(list(features), True), depths)
        for depth, states in enumerate(hidden, 1):
            states[:, :depth] = torch.nan
        return [hidden[:, row, : len(sequence)] for row, sequence in enumerate(sequences)]

    @without_cudnn
    def step(
        self, ids: Tensor, previous: Tensor, positions: Tensor, mask: Tensor, cache: Any
    ) -> States:
        states: States = self.body(self.embed(ids), previous, positions, mask, cache)
        return states


@without_cudnn
def unroll(network: nn.Module, embedded: Tensor, features: Tensor, depths: int) -> Tensor:
    """Draft a chain from every position at once: [B, T, d] to [depths, B, T, d].

    Each pass goes one step deeper. A draft at t sees the first pass up to where its chain began,
    and in each later pass the one step of its own chain.
    """
    positions = torch.arange(embedded.shape[1], device=embedded.device)
    back = positions[:, None] - positions  # [query, key]
    cache = DynamicCache()
    hidden = []
    for depth in range(depths):
        # Position 0 has no state before it, so an engine never feeds it to the drafter.
        context = (back >= depth) & (positions > 0)
        mask = torch.cat([context, *(back == step for step in reversed(range(depth)))], 1)
        mask[:, -len(positions) :] |= back == 0
        states = network(embedded, features.roll(1, 1), positions[None], mask[None, None], cache)
        hidden.append(states.hidden)
        features = states.features
    return torch.stack(hidden)


def decoder_stack(config: Mapping[str, Any]) -> Any:
    """The family's own transformers model, reduced to its layers and rotary embedding."""
    family = config.get("model_type")
    if family not in FAMILIES:
        raise RdkError(f"EAGLE layers must be one of {', '.join(FAMILIES)}, not {family}")
    # Published configs keep the target's per-layer settings beside a single layer.
    bare = {"vocab_size": 1, "layer_types": None, "use_sliding_window": False}
    bare |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    settings = AutoConfig.for_model(**{**config, **bare})
    body = AutoModel.from_config(settings, attn_implementation="sdpa", dtype=torch.float32)
    body.embed_tokens = None
    body.norm = nn.Identity()
    return body


def _fill(network: nn.Module, tensors: Mapping[str, Tensor], name: str) -> None:
    """Load a checkpoint's tensors. Published ones differ in which biases they have."""
    for path, module in network.named_modules():
        if isinstance(module, nn.Linear):
            has_bias = f"{path.removeprefix('body.')}.bias" in tensors
            bias = nn.Parameter(torch.empty(module.out_features)) if has_bias else None
            module.register_parameter("bias", bias)
    for path, parameter in network.named_parameters():
        key = path.removeprefix("body.")
        if key not in tensors:
            raise RdkError(f"the EAGLE checkpoint {name} lacks {key}")
        if tensors[key].shape != parameter.shape:
            raise RdkError(
                f"{key} in {name} has shape {list(tensors[key].shape)}, "
                f"but its config.json implies {list(parameter.shape)}"
            )
        parameter.data.copy_(tensors[key])


def check_made_for(name: str, config: Mapping[str, Any], target: ModelSource, *keys: str) -> None:
    for key in keys:
        theirs, wanted = config.get(key), getattr(target.config.get_text_config(), key)
        if theirs != wanted:
            raise RdkError(f"{name} is not for {target.name}: its {key} is {theirs}, not {wanted}")
