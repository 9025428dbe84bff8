"""A causal language model, split at its head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rdk.errors import RdkError
from rdk.models.loading import load_causal_lm


class CausalLM:
    """Gives the states that enter the head, and the model's own logits for such states."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        self.name = name
        self.device = device
        self.model: Any = load_causal_lm(name, device, dtype)
        self.config = self.model.config.get_text_config()
        self.head: torch.nn.Linear = self.model.get_output_embeddings()
        self.context: int = getattr(self.config, "max_position_embeddings", None) or 2**20
        self._check_split()

    def states(self, sequences: Sequence[Tensor]) -> list[Tensor]:
        """[T] ids to [T, d] states, for each sequence. State t predicts token t + 1."""
        # Padding on the right needs no mask: nothing before it can attend to it.
        ids = pad_sequence(list(sequences), batch_first=True).to(self.device)
        hidden = self.model.base_model(ids, use_cache=False).last_hidden_state
        return [row[: len(sequence)] for row, sequence in zip(hidden, sequences, strict=True)]

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., d] to float32 [..., V], with the scale and soft cap that some families apply."""
        logits: Tensor = self.head(hidden).float()
        if scale := getattr(self.config, "logit_scale", None):
            logits *= scale
        if divisor := getattr(self.config, "logits_scaling", None):
            logits /= divisor
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return logits

    def _check_split(self) -> None:
        ids = torch.arange(4, device=self.device)
        expected = self.model(ids[None], use_cache=False).logits[0].float()
        if not expected.isfinite().all():
            raise RdkError(f"{self.name} gives NaN or infinite logits in {self.model.dtype}")
        error = self.logits(self.states([ids])[0]) - expected
        if error.norm() > 0.02 * expected.norm():
            raise RdkError(
                f"{self.name} is not supported: its logits are not its head applied to its last "
                "hidden state"
            )
