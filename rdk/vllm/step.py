"""The end of a draft step: from the drafter's last states to its tokens.

vLLM's drafters differ in what they do before their head, such as a last norm, and in where they
keep it. But all hand it to a `LogitsProcessor`. So we run a drafter's own code up to that call and
leave it there, which also skips what it would do after: spreading its logits over the vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from rdk.errors import RdkError
from rdk.heads.head import Head
from rdk.kernels.context import Context, History
from rdk.logit_transform import LogitTransform
from rdk.output_layer import OutputLayer
from rdk.serving.hooks import around
from rdk.serving.runtime import Runtime

_TOLERANCE = 0.2  # vLLM may round the states to 4 bits for a quantised head


@dataclass
class Reached(Exception):
    """What the drafter gave its processor."""

    processor: Any
    layer: Any
    states: Tensor
    bias: Tensor | None


class DraftStep:
    def __init__(self, speculator: Any) -> None:
        self._speculator, model = speculator, speculator.model
        self.is_block: bool = speculator.method == "dflash"
        self.takes_top_k = type(speculator).__name__ == "DFlash2Speculator"
        logits = partial(speculator.compute_draft_logits, spec_step_idx=0)
        self._own: Callable[[Tensor], Any] = (
            model.compute_candidates if self.takes_top_k else logits
        )
        self._stopping = False
        for processor in model.modules():
            if isinstance(processor, LogitsProcessor):
                around(processor, "_apply_head", partial(self._at_head, processor))
        noise = torch.randn(8, speculator.hidden_size, generator=torch.Generator().manual_seed(0))
        self._noise = noise.to(speculator.device, speculator.dtype)
        self.example = self._reach(self._noise)
        if self.example.bias is not None:
            raise RdkError(f"the head of {type(model).__name__} has a bias, which RDK's heads lack")

    @property
    def transform(self) -> LogitTransform:
        scale, cap = self.example.processor.scale, self.example.processor.soft_cap
        # vLLM scales the logits after their cap, and only a top k before it.
        return LogitTransform(scale, cap if self.takes_top_k or not cap else cap * scale)

    def check(self, output: OutputLayer) -> None:
        """That the drafter's own logits are this layer's: its rows, their tokens and its scale."""
        ours = output.logits(self.example.states)
        theirs = ours.new_full((len(ours), output.vocab_size), torch.nan)
        if self.takes_top_k:
            theirs.scatter_(1, *self._own(self._noise))
        else:
            logits = self._own(self._noise)[:, : output.vocab_size]
            theirs[:, : logits.shape[1]] = logits
        theirs = theirs[:, output.tokens]
        known = ~theirs.isnan()
        if not (ours - theirs)[known].norm() <= _TOLERANCE * ours[known].norm():
            name = type(self._speculator.model).__name__
            raise RdkError(f"the logits of {name} are not those of its head, as RDK reads that")

    def attach(self, runtime: Runtime) -> None:
        """If it has no head, the states are only noted."""
        speculator, draft = self._speculator, partial(self._draft, runtime)
        if self.takes_top_k:
            around(speculator.model, "compute_candidates", partial(draft, self._top_k))
        else:
            around(speculator, "get_draft_top_tokens", partial(draft, _best))
            around(speculator, "compute_draft_logits", partial(draft, self._logits))
        if runtime.head is not None:  # unless it wants logits, vLLM then asks for the top alone
            wants_logits = (
                speculator.use_draft_logits or speculator.acceptance_estimator is not None
            )
            speculator.use_local_argmax_reduction = not wants_logits

    def _draft(
        self,
        runtime: Runtime,
        answer: Callable[[Head, Tensor], Any],
        original: Callable[..., Any],
        hidden: Tensor,
        *args: Any,
    ) -> Any:
        states = self._reach(hidden).states
        head = runtime.draft(states, self._context(runtime.history, len(states)))
        return original(hidden, *args) if head is None else answer(head, states)

    def _context(self, history: History, rows: int) -> Context:
        """From vLLM's own buffers. One graph may serve every step of a chain, so only the device
        knows a draft's depth."""
        own = self._speculator
        if self.is_block:
            slots = own.sample_idx_mapping[: rows : own.num_speculative_steps]
            return history.context(slots, is_block=True)
        return history.context(
            own.idx_mapping[:rows], own.draft_tokens[:rows], own.current_draft_step
        )

    def _logits(self, head: Head, states: Tensor) -> Tensor:
        """vLLM draws from these, and verifies against its copy: both must have one dtype."""
        logits, cache = head.probs(states).log_(), self._speculator.draft_logits
        return logits if cache is None else logits[:, : cache.values.shape[-1]].to(cache.values)

    def _top_k(self, head: Head, states: Tensor) -> tuple[Tensor, Tensor]:
        logits, ids = head.top_logits(states, self._speculator.top_k)
        return ids, logits

    def _reach(self, hidden: Tensor) -> Reached:
        self._stopping = True
        try:
            self._own(hidden)
        except Reached as reached:
            return reached.with_traceback(None)
        finally:
            self._stopping = False
        raise RdkError(f"{type(self._speculator.model).__name__} has no plain head to replace")

    def _at_head(self, processor: Any, original: Callable[..., Tensor], *args: Any) -> Tensor:
        if self._stopping:
            raise Reached(processor, *args)
        return original(*args)


def _best(head: Head, states: Tensor) -> Tensor:
    return head.argmax(states)
