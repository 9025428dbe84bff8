"""The hooks through which RDK sees a server's drafts, results and requests."""

import atexit
from collections import deque
from collections.abc import Callable
from functools import cache
from threading import Timer
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rdk.serving.engine import Cycle, OnCycle, OnStates
from rdk.serving.hooks import after, ahead_of, around
from rdk.serving.tap import WATCHED, is_written, mark_unwritten
from rdk.vllm.context import Follower, on_each_start

_LULL = 10  # seconds
_LISTENERS = "_rdk_listeners"

OnTokens = Callable[[list[str], list[list[int]]], None]  # requests, and a cycle's tokens for each


class States:
    """Those of the latest draft. CUDA graphs write here, at a depth that only the device knows."""

    def __init__(self, speculator: Any, like: Tensor) -> None:
        self._speculator = speculator
        with torch.inference_mode(False):  # it is written under both modes
            self.all = like.new_zeros(WATCHED, speculator.num_speculative_steps, like.shape[1])

    def write(self, states: Tensor) -> None:
        """[requests, n, d]: one step of a chain, or every step of a block."""
        states, rows = states[:WATCHED].to(self.all.dtype), self.all[: len(states)]
        if states.shape[1] == rows.shape[1]:
            rows.copy_(states)
        else:
            rows.index_copy_(1, self._speculator.current_draft_step.view(1), states)

    def are_written_by(self, draft: Callable[[], None]) -> bool:
        mark_unwritten(self.all)
        draft()
        return is_written(self.all, self.all.shape[1])


def drafts(
    runner: Any, states: States, follower: Follower | None, on_states: OnStates, on_cycle: OnCycle
) -> None:
    sampled: list[tuple[Any, Any]] = []

    @torch.inference_mode()
    def drafted(*_: object, **__: object) -> None:
        if not sampled:
            return
        batch, (output, counts, _) = sampled.pop()
        # vLLM also drafts after a prompt's earlier chunks, and throws that away.
        ends = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
        real = np.flatnonzero((ends >= batch.prefill_len_np)[:WATCHED])
        if not len(real):
            return
        rows: slice | Tensor = slice(len(real))
        if real[-1] >= len(real):
            host = torch.tensor(real.tolist(), pin_memory=counts.is_cuda)
            rows = host.to(counts.device, non_blocking=True)
        # A batch may verify fewer steps than the longest draft. The others have stale states.
        steps = int(batch.num_draft_tokens_per_req.max()) if batch.num_draft_tokens else 0
        tokens = output.sampled_token_ids[rows, :steps]
        context = follower.history.context(batch.idx_mapping[rows]) if follower else None
        on_states(0, states.all[rows], None)
        on_cycle(Cycle([batch.req_ids[row] for row in real], tokens, counts[rows], context))

    after(runner, "sample", lambda result, _, batch, *__: sampled.append((batch, result)))
    after(runner, "sample_tokens", drafted)


def results(runner: Any, on_tokens: OnTokens) -> None:
    """`on_tokens` runs once the host has them, on whichever thread vLLM waits for that."""

    def listen(output: Any, *_: object, **__: object) -> None:
        if output is not None:
            vars(output).setdefault(_LISTENERS, []).append(on_tokens)

    _hook_outputs()
    after(runner, "sample_tokens", listen)


@cache
def _hook_outputs() -> None:
    """On the class: a hook on each output would be a cycle, which keeps its tensors alive."""
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    def arrived(result: Any, output: Any) -> None:
        for on_tokens in vars(output).pop(_LISTENERS, ()):
            on_tokens(result.req_ids, result.sampled_token_ids)

    after(AsyncOutput, "get_output", arrived)


def idling(runner: Any, on_idle: Callable[[], None]) -> None:
    """An idle worker sleeps. Its last work is an empty step, which frees the last request."""

    @torch.inference_mode()
    def stepped(*_: object, dummy_run: bool = False, **__: object) -> None:
        if not dummy_run and not runner.req_states.num_reqs:
            on_idle()

    after(runner, "execute_model", stepped)


class Lull:
    """Calls `on_lull` once the worker has had no work for a while, from a thread of its own.

    vLLM may kill its worker with no warning, so a record cannot wait for the next request.
    """

    def __init__(self, runner: Any, on_lull: Callable[[], None]) -> None:
        self._runner, self._on_lull = runner, on_lull
        self._timer: Timer | None = None
        ahead_of(runner, "execute_model", self.end)
        idling(runner, self._begin)

    def end(self) -> None:
        """If `on_lull` is under way, wait for it."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
            self._timer = None

    def _begin(self) -> None:
        self._timer = Timer(_LULL, self._call)
        self._timer.daemon = True
        self._timer.start()

    def _call(self) -> None:
        device = self._runner.device
        with torch.cuda.device(device if device.type == "cuda" else -1):
            self._on_lull()


class Answers:
    """Each request's tokens, less those that a draft carried past its end."""

    def __init__(self, runner: Any, on_answer: Callable[[list[int]], None]) -> None:
        self._on_answer = on_answer
        self._open: dict[str, tuple[int, set[int]]] = {}  # the tokens left, and those that stop it
        self._arrived: deque[tuple[list[str], list[list[int]]]] = deque()
        on_each_start(runner, self._started)
        after(runner.speculator, "on_requests_finished", self._finished)
        after(runner, "sample", lambda *_: self.count())
        results(runner, lambda *cycle: self._arrived.append(cycle))

    def count(self) -> None:
        """Not on the thread that they arrive on, which runs beside the worker's."""
        while self._arrived:
            for request, tokens in zip(*self._arrived.popleft(), strict=True):
                left, stops = self._open.get(request, (0, set()))
                left = next((i + 1 for i, x in enumerate(tokens[:left]) if x in stops), left)
                if tokens := tokens[:left]:
                    self._open[request] = left - len(tokens), stops
                    self._on_answer(tokens)

    def _started(self, slot: int, request: Any) -> None:
        self.count()
        sampling, written = request.sampling_params, len(request.prefill_token_ids)
        stops = {*(sampling.stop_token_ids or ()), sampling.eos_token_id}
        self._open[request.req_id] = request.prompt_len + sampling.max_tokens - written, stops

    def _finished(self, _: None, requests: set[str]) -> None:
        self.count()
        for request in requests:
            self._open.pop(request, None)


def stopping(worker: Any, on_stop: Callable[[], None]) -> None:
    def shutdown(original: Callable[[], None]) -> None:
        atexit.unregister(on_stop)
        try:
            on_stop()
        finally:
            original()

    atexit.register(on_stop)  # an engine in the user's own process is never shut down
    around(worker, "shutdown", shutdown)
