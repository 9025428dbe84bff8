"""What RDK does in every worker: hold the head, follow each request's tokens, report cycles."""

from abc import ABC, abstractmethod
from dataclasses import replace
from operator import add
from typing import Any, ClassVar

import torch
from sglang.srt.runtime_context import get_spec
from torch import Tensor

from rdk.errors import RdkError
from rdk.heads.head import Head
from rdk.kernels.context import History
from rdk.output_layer import OutputLayer
from rdk.serving.engine import Cycle, OnCycle, OnStates, Options


class Drafting(ABC):
    """The part of `serving.engine.Engine` that differs between workers. Making one hooks it in.

    All that it writes goes in order on the stream that drafts, so overlap changes nothing.
    """

    workers: ClassVar[tuple[str, ...]]  # the classes that it knows. A subclass may draft otherwise
    kind: str
    steps_ahead: int
    samples_drafts = False

    def __init__(self, worker: Any) -> None:
        spec = get_spec()
        self.steps: int = spec.speculative_num_steps
        self.topk: int = spec.speculative_eagle_topk
        self._target = worker.target_worker.model_runner
        self.device = torch.device(self._target.device)
        self.dim: int = worker.draft_worker.draft_runner.model_config.hidden_size
        self.vocab_size: int = self._target.model_config.vocab_size
        self._head: Head | None = None  # None while SGLang's own drafts, and we only record
        self._history: History | None = None
        self._slots = torch.empty(0)  # of the requests whose states the head gets next
        self._on_states: OnStates = lambda *_: None
        self._on_cycle: OnCycle = lambda _: None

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

    def check_started(self) -> None:  # noqa: B027 (most need nothing)
        """Once SGLang has captured its graphs."""

    def draft_with(self, head: Head) -> None:
        self._head = head
        if head.takes_context:
            self._follow()

    def watch(self, on_states: OnStates, on_cycle: OnCycle, with_context: bool) -> None:
        self._on_states, self._on_cycle = on_states, on_cycle
        if with_context:
            self._follow()

    def _follow(self) -> None:
        if self._history is None:
            slots = len(self._target.req_to_token_pool.req_to_token)
            self._history = History(slots, self.vocab_size, self.device)

    def _head_now(self, branch: Tensor | None = None, is_block: bool = False) -> Head | None:
        if self._head is None or self._history is None:
            return self._head
        context = self._history.context(self._slots, branch)
        return self._head.given(replace(context, is_block=is_block))

    def _prefilled(self, batch: Any, new: Tensor) -> None:
        """The request has the tokens that a cached prefix, or an earlier chunk, keeps from us."""
        if self._history is None or not batch.reqs:
            return
        decoding = {id(request) for request in batch.decoding_reqs or ()}  # we have theirs
        ends = map(add, batch.prefix_lens, batch.extend_lens)
        slots = batch.req_pool_indices_cpu.tolist()
        for request, slot, end in zip(batch.reqs, slots, ends, strict=True):
            if id(request) not in decoding:
                self._history.start(slot, (request.origin_input_ids + request.output_ids)[:end])
        self._history.extend(batch.req_pool_indices, new[:, None], 1)

    def _verified(self, batch: Any, result: Any) -> None:
        if self._history is not None and batch.reqs:
            tokens = result.next_token_ids.view(len(batch.reqs), -1)  # the accepted ones first
            self._history.extend(batch.req_pool_indices, tokens, result.accept_lens)

    def _end_cycle(self, batch: Any, result: Any) -> None:
        if names := [request.rid for request in batch.reqs]:
            context = self._history.context(batch.req_pool_indices) if self._history else None
            tokens = result.next_token_ids.view(len(names), -1)
            self._on_cycle(Cycle(names, tokens, result.accept_lens, context))
