"""A causal language model, split at its head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rdk.errors import RdkError
from rdk.logit_transform import LogitTransform
from rdk.models.attention import cache_keyword, without_cudnn
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource
from rdk.models.weights import load_model
from rdk.output_layer import OutputLayer


@dataclass(frozen=True)
class States:
    """A model's states at some positions. State t predicts token t + 1."""

    hidden: Tensor  # [..., T, d]: what enters the head
    features: Tensor  # [..., T, f]: what a drafter reads: `hidden`, or inner layers side by side

    def __getitem__(self, index: Any) -> "States":
        hidden = self.hidden[index]
        return States(hidden, hidden if self.features is self.hidden else self.features[index])

    @staticmethod
    def join(parts: Sequence["States"]) -> "States":
        hidden = torch.cat([part.hidden for part in parts], -2)
        if parts[0].features is parts[0].hidden:
            return States(hidden, hidden)
        return States(hidden, torch.cat([part.features for part in parts], -2))


class CausalLM:
    """Gives the states that enter the head, and the model's own logits for such states."""

    def __init__(self, source: ModelSource, options: LoadOptions) -> None:
        self.source, self.name, self.options = source, source.name, options
        self.device, self.context = options.device, source.context
        self.model, self.bytes_per_weight = load_model(source, options)
        self.dtype, self.decoder = options.dtype, self.model.get_decoder()
        if hasattr(self.decoder, "lm_head"):  # Llama 4 calls its whole language model that
            self.decoder = self.decoder.model
        self._cache_keyword = cache_keyword(self.decoder)
        self.config = config = self.model.config.get_text_config()
        self.head: Any = self.model.get_output_embeddings()
        self.transform = LogitTransform(
            (getattr(config, "logit_scale", None) or 1)
            / (getattr(config, "logits_scaling", None) or 1),
            getattr(config, "final_logit_softcapping", None) or None,
        )
        self.taps: Sequence[int] = ()  # the features are its states after so many layers
        self._check_split()

    @without_cudnn
    def forward(self, ids: Tensor, cache: Any = None, **inputs: Any) -> States:
        """[B, T] ids, and whatever else the transformers model takes."""
        inputs |= {self._cache_keyword: cache, "use_cache": cache is not None}
        with self._tapped() as inner:
            hidden = self.decoder(ids, **inputs).last_hidden_state.to(self.device)
        return States(hidden, torch.cat(inner, -1) if inner else hidden)

    def read(self, ids: Tensor, positions: Tensor, mask: Tensor, cache: Any) -> States:
        """[B, T] ids after those in the cache, at [B, T] positions, under a [B, 1, T, S] mask."""
        return self.forward(ids, cache, position_ids=positions, attention_mask=mask)

    def states(self, sequences: Sequence[Tensor]) -> list[States]:
        # Padding on the right needs no mask: nothing before it can attend to it.
        ids = pad_sequence(list(sequences), batch_first=True).to(self.device)
        states = self.forward(ids)
        return [states[row, : len(sequence)] for row, sequence in enumerate(sequences)]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.transform(self.head(hidden).to(self.device))

    def output_layer(self, *, bias: bool = True) -> OutputLayer:
        """On this model's device, wherever it is kept. If a `bias` counts, one is refused."""
        if bias and self.head.bias is not None and self.head.bias.any():
            raise RdkError(f"the head of {self.name} has a bias, which draft heads do not support")
        if isinstance(weight := self.head.weight, Tensor):
            weight = self.head._hf_hook.weights_map["weight"] if weight.is_meta else weight.data
        return OutputLayer(weight.to(self.device), self.config.vocab_size, None, self.transform)

    @contextmanager
    def reporting(self, tokens: int, on_tokens: Callable[[int], None]) -> Iterator[None]:
        """Count one pass's tokens a share with each layer, as the pass can take minutes."""
        lists = (module for module in self.decoder.modules() if isinstance(module, nn.ModuleList))
        layers = next(lists, nn.ModuleList())
        left, layers_left = tokens, len(layers)

        def report(*_: object) -> None:
            nonlocal left, layers_left
            on_tokens(share := left // max(layers_left, 1))
            left, layers_left = left - share, layers_left - 1

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(report))
            yield
        on_tokens(left)

    @contextmanager
    def _tapped(self) -> Iterator[list[Tensor]]:
        inner: list[Tensor] = []

        def keep(layer: object, inputs: Sequence[Tensor]) -> None:
            inner.append(inputs[0].to(self.device))

        def keep_last(layer: object, inputs: object, output: Any) -> None:
            keep(layer, [output] if isinstance(output, Tensor) else output)

        with ExitStack() as hooks:
            for tap in self.taps:
                if tap < len(layers := self.decoder.layers):
                    hooks.enter_context(layers[tap].register_forward_pre_hook(keep))
                else:
                    hooks.enter_context(layers[-1].register_forward_hook(keep_last))
            yield inner

    def _check_split(self) -> None:
        ids = torch.arange(4, device=self.device)
        expected = self.model(ids[None], use_cache=False).logits[0].float()
        if not expected.isfinite().all():
            raise RdkError(f"{self.name} gives NaN or infinite logits in {self.model.dtype}")
        error = self.logits(self.states([ids])[0].hidden) - expected
        if error.norm() > 0.02 * expected.norm():
            raise RdkError(f"{self.name} is not supported: its head does not give its logits")
