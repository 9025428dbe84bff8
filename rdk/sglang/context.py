"""Following each request's tokens, and each draft's branch, through SGLang's draft worker."""

from collections.abc import Callable
from operator import add
from typing import Any

import torch
from torch import Tensor

from rdk.kernels.choice import kernels_for
from rdk.kernels.context import Context, History
from rdk.serving.hooks import after, around


class Follower:
    """All that it writes goes in order on the stream that drafts, so overlap changes nothing."""

    def __init__(self, worker: Any, vocab_size: int, topk: int) -> None:
        from sglang.srt.speculative import eagle_worker_v2

        table = worker.req_to_token_pool.req_to_token
        self.history = History(len(table), vocab_size, table.device)
        self._topk, self._grow = topk, kernels_for(table.device).grow
        self._drafting = False
        self._slots = torch.empty(0)
        self._branch: Tensor | None = None
        self._picks: Tensor | None = None
        around(worker, "_draft_extend_for_prefill", self._prefill)
        around(worker, "_draft_extend_for_decode", self._commit)
        around(worker, "draft_forward", self._draft)
        after(eagle_worker_v2, "select_top_k_tokens", self._selected)
        processor = worker.draft_runner.model.logits_processor
        around(processor, "forward", torch.compiler.disable(self._step))

    def context(self) -> Context:
        """Of the states that the head is about to get."""
        return self.history.context(self._slots, self._branch)

    def _prefill(
        self,
        original: Callable[..., Any],
        batch: Any,
        hidden: Tensor,
        new: Tensor,
        *a: Any,
        **k: Any,
    ) -> Any:
        """The request has the tokens that a cached prefix, or an earlier chunk, keeps from us."""
        if batch.reqs:
            decoding = {id(request) for request in batch.decoding_reqs or ()}  # we have theirs
            ends = map(add, batch.prefix_lens, batch.extend_lens)
            slots = batch.req_pool_indices_cpu.tolist()
            for request, slot, end in zip(batch.reqs, slots, ends, strict=True):
                if id(request) not in decoding:
                    self.history.start(slot, (request.origin_input_ids + request.output_ids)[:end])
            self.history.extend(batch.req_pool_indices, new[:, None], 1)
        return original(batch, hidden, new, *a, **k)

    def _commit(self, original: Callable[..., Any], batch: Any, result: Any, **kwargs: Any) -> Any:
        if batch.reqs:
            tokens = result.next_token_ids.view(len(batch.reqs), -1)  # the accepted ones first
            self.history.extend(batch.req_pool_indices, tokens, result.accept_lens)
        return original(batch, result, **kwargs)

    def _draft(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._drafting = True
        try:
            return original(*args, **kwargs)
        finally:
            self._drafting, self._branch, self._picks = False, None, None

    def _selected(self, result: Any, step: int, *args: Any, **kwargs: Any) -> None:
        self._picks = result[3][2] if step and self._topk > 1 else None

    def _step(
        self, original: Any, ids: Tensor, hidden: Tensor, head: Any, batch: Any, *a: Any, **k: Any
    ) -> Any:
        self._slots = batch.req_pool_indices
        if self._drafting and len(ids):
            depth = 0 if self._branch is None else self._branch.shape[1]
            first = self._topk + self._topk**2 * (depth - 1)
            self._branch = self._grow(self._branch, ids, self._picks, first)
        return original(ids, hidden, head, batch, *a, **k)
