"""Following each request's tokens, and its draft so far, through vLLM's model runner."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rdk.kernels.context import Context, History
from rdk.serving.hooks import after


def on_each_start(runner: Any, hook: Callable[[int, Any], None]) -> None:
    """`hook` gets the slot and the `NewRequestData` of each request that starts, or resumes."""

    def added(_: None, scheduled: Any) -> None:
        for request in scheduled.scheduled_new_reqs:
            hook(runner.req_states.req_id_to_index[request.req_id], request)

    after(runner, "add_requests", added)


class Follower:
    """All that it writes goes in order on the stream that drafts, so async scheduling is safe.

    One CUDA graph may serve every step of a chain, so only the device knows a draft's depth. A
    drafted token is therefore put just past its request's end, where the next verified ones land.
    """

    def __init__(self, runner: Any, is_block: bool) -> None:
        self._spare, self._is_block = runner.max_num_reqs, is_block  # the slot of padding rows
        self.history = History(self._spare + 1, runner.vocab_size, runner.device)
        with torch.inference_mode(False):  # they are written under both modes
            self._slots = torch.full([self._spare], self._spare, device=runner.device)
            self._ends = torch.zeros_like(self._slots)
        self._all = self.history.context(self._slots)
        on_each_start(runner, self._started)
        after(runner, "sample", self._sampled)

    def context(self, requests: int) -> Context:
        """Of the states that the head is about to get."""
        slots, ends = self._slots[:requests], self._ends[:requests]
        return Context(self._all.tokens, self._all.lengths, slots, None, ends, self._is_block)

    def drafted(self, tokens: Tensor) -> None:
        """One step of a chain: a token for each request."""
        slots, ends = self._slots[: len(tokens)], self._ends[: len(tokens)]
        self._all.tokens[slots, ends % self._all.tokens.shape[1]] = tokens.int()
        ends += 1

    def _started(self, slot: int, request: Any) -> None:
        """All of its prompt, though that may be cached or come in chunks, and after a preemption
        its answer so far."""
        self.history.start(slot, request.prefill_token_ids)

    def _sampled(self, result: Any, hidden: Tensor, batch: Any, *_: object) -> None:
        output, counts, _ = result  # a prompt's chunk counts no token, unless it is the last
        self.history.extend(batch.idx_mapping, output.sampled_token_ids, counts)
        self._slots[: batch.num_reqs] = batch.idx_mapping
        self._slots[batch.num_reqs :] = self._spare
        torch.index_select(self._all.lengths, 0, self._slots, out=self._ends)
