"""The names of vLLM's worker and speculator that RDK relies on.

`step` has those of the drafter's head, `context` those of the requests' tokens, and `watching`
those of what happens while it serves.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from rdk.files import model_reference
from rdk.heads.head import Head
from rdk.output_layer import OutputLayer
from rdk.serving.engine import OnCycle, OnStates, Options
from rdk.serving.hooks import after, ahead_of, around, hooked
from rdk.serving.install import installed
from rdk.store.manifest import Models, Serving
from rdk.vllm import layers, metrics, watching
from rdk.vllm.context import Follower
from rdk.vllm.options import kind_of
from rdk.vllm.step import DraftStep


def attach(worker: Any, options: Options) -> None:
    """To the three steps in which a worker loads, sizes its KV cache and captures its graphs."""
    starting, sizes = ExitStack(), list[int]()
    worker.rdk_status = worker.rdk_flush = lambda: None  # `collective_rpc` calls every rank's

    def load(original: Callable[..., None], **given: Any) -> None:
        with layers.keeping_quantised():
            original(**given)

    @torch.no_grad()
    def size_cache(original: Callable[[], int]) -> int:
        engine = VllmEngine(worker)
        starting.callback(engine.start_watching)
        starting.enter_context(installed(options, engine, lambda: sizes.append(original())))
        return sizes[0]

    @torch.no_grad()
    def capture(original: Callable[[], Any]) -> Any:
        if not sizes:  # vLLM sizes no cache for models that need none
            size_cache(lambda: 0)
        # vLLM reports every kernel that is compiled after its warm-up, and ours comes last.
        with hooked(worker, "_maybe_activate_jit_monitor", lambda _: None), starting:
            times = original()
        if worker.device.type != "cpu":
            worker._maybe_activate_jit_monitor()
        return times

    around(worker, "load_model", load)
    around(worker, "determine_available_memory", size_cache)
    around(worker, "compile_or_warm_up_model", capture)


class VllmEngine:
    """See `serving.engine.Engine`."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._runner = worker, worker.model_runner
        self._speculator = speculator = self._runner.speculator
        spec, target = worker.speculative_config, worker.model_config
        self._step = DraftStep(speculator)
        self._watchers: list[Callable[[], object]] = []
        self._states = watching.States(speculator, self._step.example.states)
        self._step.on_states = self._states.write
        draft = model_reference(spec.draft_model_config.model)
        self.models = Models(model_reference(target.model), draft, kind_of(spec.method))
        self.steps = self.steps_ahead = speculator.num_speculative_steps
        self.topk = 1
        chain = f"{self.steps}/1/{self.steps + 1}"
        self.serving = Serving(chain, None, target.trust_remote_code, engine="vllm")
        self.draft_revision: str | None = spec.revision
        self.is_first_rank: bool = get_tp_group().rank_in_group == 0
        self.samples_drafts: bool = speculator.use_draft_logits
        self.fixed_shape = not spec.uses_dynamic_speculative_decoding()
        self.has_metrics = self.is_first_rank and metrics.publish()
        self.device: torch.device = worker.device
        self._step.check(output := self.output_layer())
        self._step.take_over()
        self.head_shape = max(len(output), len(output.target or ())), output.dim

    @cached_property
    def _follower(self) -> Follower:
        return Follower(self._runner, self._step.is_block)

    def output_layer(self) -> OutputLayer:
        example, vocab_size = self._step.example, self._runner.vocab_size
        d2t = getattr(self._speculator.model, "draft_id_to_target_id", None)
        own = layers.output_layer(example.layer, example.processor.org_vocab_size, d2t, vocab_size)
        return replace(own, transform=self._step.transform, target=self._targets_layer)

    @cached_property
    def _targets_layer(self) -> OutputLayer | None:
        if getattr(self._speculator.model, "draft_id_to_target_id", None) is None:
            return None
        return layers.targets_layer(self._runner.get_model(), self._runner.vocab_size)

    def draft_with(self, head: Head) -> None:
        self._step.draft_with(head, self._follower if head.takes_context else None)

    def probe(self, states: Tensor) -> bool:
        """With one of vLLM's own dummy batches, which replays the graphs that it will serve by."""
        return self._states.are_written_by(self._worker.execute_dummy_batch)

    def describe(self, hook: Callable[[], dict[str, Any]]) -> None:
        self._worker.rdk_status = hook

    def watch_weights(self, before: Callable[[], None], changed: Callable[[], str | None]) -> None:
        for name in ("sleep", "reload_weights", "update_weights", "shutdown"):
            ahead_of(self._worker, name, before)
        for name in ("reload_weights", "finish_weight_update"):
            after(self._worker, name, lambda *_, **__: changed())

    def watch_drafts(self, on_states: OnStates, on_cycle: OnCycle, with_context: bool) -> None:
        follower = self._follower if with_context else None
        self._later(watching.drafts, self._runner, self._states, follower, on_states, on_cycle)

    def watch_results(
        self, on_accepted: Callable[[list[int]], None], on_idle: Callable[[], None]
    ) -> None:
        def on_tokens(_: list[str], rows: list[list[int]]) -> None:
            on_accepted([token for row in rows for token in row[:-1]])

        self._later(watching.results, self._runner, on_tokens)
        self._later(watching.idling, self._runner, on_idle)

    def watch_requests(
        self,
        on_answer: Callable[[list[int]], None],
        on_idle: Callable[[], None],
        on_flush: Callable[[], None],
    ) -> None:
        def watch() -> None:
            answers = watching.Answers(self._runner, on_answer)

            @torch.inference_mode()
            def save(how: Callable[[], None]) -> None:
                answers.count()
                how()

            def flush() -> None:
                lull.end()
                save(on_flush)

            lull = watching.Lull(self._runner, partial(save, on_idle))
            watching.stopping(self._worker, flush)
            self._worker.rdk_flush = flush

        self._later(watch)

    def start_watching(self) -> None:
        """Only now: vLLM warms up with made-up requests, which must not be counted or learnt."""
        for watch in self._watchers:
            watch()

    def _later(self, watch: Callable[..., object], *args: object) -> None:
        self._watchers.append(partial(watch, *args))
