"""Workers that draft a step at a time, through models that end in SGLang's `LogitsProcessor`."""

import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsMetadata
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_spec
from torch import Tensor

from rdk.drafters.kinds import MTP
from rdk.errors import RdkError
from rdk.heads.head import guesses
from rdk.output_layer import OutputLayer
from rdk.serving.hooks import around
from rdk.sglang import layers
from rdk.sglang.proposal import Proposal
from rdk.sglang.workers.drafting import Drafting


class Stepwise(Drafting):
    """Our head takes the place of the processor's logits. What it gives is a `Proposal`."""

    def __init__(self, worker: Any, runners: Sequence[Any]) -> None:
        super().__init__(worker)
        spec, self._models = get_spec(), [runner.model for runner in runners]
        self.kind, name = spec.speculative_algorithm, type(self._models[0]).__name__
        if self.kind == "EAGLE" and re.search("MTP|NextN", name):
            self.kind = MTP  # SGLang forgets the difference as it reads its arguments
        self.samples_drafts = spec.speculative_use_rejection_sampling
        self._branch: Tensor | None = None
        self._latest: Tensor | Proposal | None = None  # kept only during a probe
        self._probing = False
        for index, model in enumerate(self._models):
            if not hasattr(model, "lm_head") or not hasattr(model, "logits_processor"):
                raise RdkError(f"{name} has no plain head for RDK to replace")
            processor = model.logits_processor
            around(processor, "forward", partial(torch.compiler.disable(self._forward), index))
            around(processor, "_get_logits", torch.compiler.disable(self._logits))
        around(worker.draft_worker, "_draft_extend_for_prefill", self._after_prefill)
        around(worker.draft_worker, "_draft_extend_for_decode", self._after_verification)

    def output_layer(self) -> OutputLayer:
        model, theirs = self._models[0], self._targets_layer()
        processor, ids = model.logits_processor, getattr(model, "hot_token_id", None)
        return layers.output_layer(model.lm_head, theirs, processor, ids, self.vocab_size)

    def probe(self, states: Tensor) -> bool:
        zeros = torch.zeros(len(states), dtype=torch.long, device=states.device)
        batch, self._probing = LogitsMetadata(ForwardMode.DECODE), True
        batch.req_pool_indices, self._branch = zeros, None  # the last capture may have left one
        holds = all(
            model.logits_processor(zeros, states, model.lm_head, batch).next_token_logits
            is self._latest
            for model in self._models
        )
        self._probing, self._latest = False, None
        return holds

    @abstractmethod
    def _begin_step(self, model: int, ids: Tensor, batch: Any) -> None:
        """Bring `_branch` up to date: that model has run on these tokens."""

    @abstractmethod
    def _report(self, hidden: Tensor) -> None:
        """Have the runtime note the states that the head is about to get, if they are a cycle's."""

    def _forward(
        self,
        model: int,
        original: Callable[..., Any],
        input_ids: Tensor,
        hidden_states: Tensor,
        lm_head: Any,
        logits_metadata: Any,  # drafters pass their whole `ForwardBatch`
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._slots = logits_metadata.req_pool_indices
        if len(hidden_states) and not self._probing:
            self._begin_step(model, input_ids, logits_metadata)
        return original(input_ids, hidden_states, lm_head, logits_metadata, *args, **kwargs)

    def _logits(self, original: Callable[..., Any], hidden: Tensor, *a: Any, **k: Any) -> Any:
        if len(hidden) and not self._probing:
            self._report(hidden)
        if (head := self._runtime.head_given(self._context(self._branch))) is None:
            return original(hidden, *a, **k)
        result: Tensor | Proposal
        if self.samples_drafts:
            # The verifier needs it whole. SGLang's checks would take -inf for an overflow.
            result = head.probs(hidden).log().clamp(min=-1e30)
        else:
            result = Proposal(*guesses(head, hidden, self.topk), head.vocab_size)
        self._latest = result if self._probing else None
        return result

    def _after_prefill(
        self, extend: Callable[..., Any], batch: Any, hidden: Tensor, new: Tensor, *a: Any, **k: Any
    ) -> Any:
        self._prefilled(batch, new)
        return extend(batch, hidden, new, *a, **k)

    def _after_verification(
        self, extend: Callable[..., None], batch: Any, result: Any, **kwargs: Any
    ) -> None:
        self._verified(batch, result)
        extend(batch, result, **kwargs)
        self._end_extension(batch, result)

    def _end_extension(self, batch: Any, result: Any) -> None:
        self._end_cycle(batch)
