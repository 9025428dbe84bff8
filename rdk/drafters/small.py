"""The plainest drafter: a small language model with the target's tokenizer."""

from collections.abc import Sequence
from typing import Any

import transformers
from torch import Tensor

from rdk.drafters.drafter import DEPTHS, StepDrafter
from rdk.errors import RdkError
from rdk.models.causal import CausalLM, States
from rdk.models.checkpoint import Checkpoint
from rdk.models.source import ModelSource


class SmallDrafter(StepDrafter):
    lm: CausalLM

    def __init__(self, checkpoint: Checkpoint | None, target: CausalLM) -> None:
        """With no checkpoint, the target drafts for itself."""
        self.lm = target
        if checkpoint and checkpoint.name != target.name:
            self.lm = CausalLM(ModelSource(checkpoint.name, target.source.trusted), target.options)
        self.body, self.output = self.lm.decoder, self.lm.output_layer()
        self.bytes_per_weight = self.lm.bytes_per_weight

    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        name, config = checkpoint.architecture, checkpoint.config
        loads = hasattr(transformers, name) or "AutoModelForCausalLM" in config.get("auto_map", ())
        return loads or not name or name.endswith("ForCausalLM")

    @staticmethod
    def check(checkpoint: Checkpoint, target: ModelSource) -> None:
        ours, theirs = target.vocabulary, ModelSource(checkpoint.name, target.trusted).vocabulary
        refusal = f"{checkpoint.name} cannot draft for {target.name}"
        if theirs.fingerprint != ours.fingerprint:
            raise RdkError(f"{refusal}: their tokenizers differ")
        if theirs.size != ours.size:
            raise RdkError(f"{refusal}: its vocab_size is {theirs.size:,}, not {ours.size:,}")

    def states(
        self,
        sequences: Sequence[Tensor],
        features: Sequence[Tensor],
        depths: int = DEPTHS,
        since: int = 0,
    ) -> list[Tensor]:
        # It reads tokens alone, so its state does not depend on the depth.
        return [states.hidden[None] for states in self.lm.states(sequences)]

    def step(
        self, ids: Tensor, previous: Tensor, positions: Tensor, mask: Tensor, cache: Any
    ) -> States:
        return self.lm.read(ids, positions, mask, cache)
