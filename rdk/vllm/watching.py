"""The hooks through which RDK sees a server's cycles, results and requests."""

import atexit
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rdk.serving.hooks import after, around
from rdk.serving.runtime import Runtime

_LISTENERS = "_rdk_listeners"

OnTokens = Callable[[list[str], list[list[int]]], None]  # requests, and a cycle's tokens for each


def on_each_start(runner: Any, hook: Callable[[int, Any], None]) -> None:
    """`hook` gets the slot and the `NewRequestData` of each request that starts, or resumes."""

    def added(_: None, scheduled: Any) -> None:
        for request in scheduled.scheduled_new_reqs:
            hook(runner.req_states.req_id_to_index[request.req_id], request)

    after(runner, "add_requests", added)


def cycles(runner: Any, runtime: Runtime, is_serving: Callable[[], bool]) -> None:
    """All that this writes goes in order on the stream that drafts, so async scheduling is safe."""

    def started(slot: int, request: Any) -> None:
        """All of its prompt, though that may be cached or come in chunks, and after a preemption
        its answer so far."""
        runtime.started(slot, request.prefill_token_ids, is_serving())

    def sampled(result: Any, hidden: Tensor, batch: Any, *_: object) -> None:
        output, counts, _ = result  # a prompt's chunk counts no token, unless it is the last
        runtime.verified(batch.idx_mapping, output.sampled_token_ids, counts)

    on_each_start(runner, started)
    after(runner, "sample", sampled)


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
