"""What RDK does in every worker: tell the runtime of each request's tokens and of each cycle."""

from abc import ABC, abstractmethod
from operator import add
from typing import Any, ClassVar

import torch
from sglang.srt.lora.layers import unwrap_lora_layer
from sglang.srt.runtime_context import get_spec
from torch import Tensor

from rdk.errors import RdkError
from rdk.kernels.context import Context
from rdk.output_layer import OutputLayer
from rdk.serving.engine import Options
from rdk.serving.runtime import Runtime


class Drafting(ABC):
    """The part of `serving.engine.Engine` that differs between workers. Making one hooks it in.

    All that it writes goes in order on the stream that drafts, so overlap changes nothing.
    """

    workers: ClassVar[tuple[str, ...]]  # the classes that it knows. A subclass may draft otherwise
    kind: str
    samples_drafts = False
    _runtime: Runtime  # from `attach` on, before which nothing drafts

    def __init__(self, worker: Any) -> None:
        spec, draft = get_spec(), worker.draft_worker.draft_runner.model_config
        self.steps: int = spec.speculative_num_steps
        self.topk: int = spec.speculative_eagle_topk
        self._target = worker.target_worker.model_runner
        self.device = torch.device(self._target.device)
        self.dim: int = draft.hidden_size
        self.vocab_size: int = self._target.model_config.vocab_size
        self.head_rows: int = getattr(draft.hf_config, "draft_vocab_size", None) or self.vocab_size
        self._is_adaptive = getattr(spec, "speculative_adaptive", False)
        self._slots = torch.empty(0)  # of the requests whose states the head gets next
        self._unproven: list[int] | None = None  # until the first cycle: the steps drafted before
        self._first: str | None = None  # the id of the first request that was no health check

    @classmethod  # noqa: B027 (most need nothing)
    def prepare(cls, options: Options) -> None:
        """Before SGLang makes its worker."""

    @classmethod
    def hooked_into(cls, worker: Any) -> "Drafting":
        if (name := type(worker).__name__) not in cls.workers:
            raise RdkError(f"RDK does not run in SGLang's {name}, which drafts in a way of its own")
        return cls(worker)

    @abstractmethod
    def output_layer(self) -> OutputLayer: ...

    @abstractmethod
    def probe(self, states: Tensor) -> bool: ...

    @property
    def slots(self) -> int:
        return len(self._target.req_to_token_pool.req_to_token)

    def attach(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def check_started(self) -> None:
        """Once SGLang has captured its graphs."""
        self._unproven = None if self._runtime.head is None else self._runtime.steps()

    def is_traffic(self, request: Any) -> bool:
        """Neither a health check nor SGLang's own warm-up, which comes first and wants 8 tokens."""
        if request.rid.startswith("HEALTH_CHECK"):
            return False
        self._first = self._first or request.rid
        return (request.rid, request.sampling_params.max_new_tokens) != (self._first, 8)

    def _targets_layer(self) -> Any:
        """Models that also read images keep it in their language model."""
        model = self._target.model
        owner = model if hasattr(model, "lm_head") else getattr(model, "language_model", None)
        return unwrap_lora_layer(getattr(owner, "lm_head", None))

    def _context(self, branch: Tensor | None = None, is_block: bool = False) -> Context:
        return self._runtime.history.context(self._slots, branch, is_block=is_block)

    def _prefilled(self, batch: Any, new: Tensor) -> None:
        """The request has the tokens that a cached prefix, or an earlier chunk, keeps from us."""
        if not batch.reqs:
            return
        decoding = {id(request) for request in batch.decoding_reqs or ()}  # we have theirs
        ends = map(add, batch.prefix_lens, batch.extend_lens)
        slots = batch.req_pool_indices_cpu.tolist()
        for request, slot, end in zip(batch.reqs, slots, ends, strict=True):
            if id(request) in decoding:
                continue
            prompt, answer = request.origin_input_ids, request.output_ids
            if end < len(prompt) + len(answer) - 1:  # an earlier chunk, whose draft is thrown away
                self._runtime.started(slot, (), is_traffic=False)
            else:
                self._runtime.started(slot, (prompt + answer)[:end], self.is_traffic(request))
        new = new.int()  # samplers differ, and each dtype would have a kernel compiled
        self._runtime.verified(batch.req_pool_indices, new[:, None], torch.ones_like(new))

    def _verified(self, batch: Any, result: Any) -> None:
        if batch.reqs:
            tokens = result.next_token_ids.view(len(batch.reqs), -1)  # the accepted ones first
            self._runtime.verified(batch.req_pool_indices, tokens, result.accept_lens)

    def _end_cycle(self, batch: Any) -> None:
        if self._unproven is not None and batch.reqs:
            before, self._unproven = self._unproven, None
            self._runtime.check_drafted(before, 1 if self._is_adaptive else self.steps)
