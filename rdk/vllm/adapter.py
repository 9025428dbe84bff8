"""The names of vLLM's worker and speculator that RDK relies on.

`step` has those of the drafter's head, and `watching` those of what happens while it serves.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from rdk.files import model_reference
from rdk.output_layer import OutputLayer
from rdk.serving.engine import Options
from rdk.serving.hooks import after, ahead_of, around, hooked
from rdk.serving.install import installed
from rdk.serving.runtime import Runtime
from rdk.store.manifest import Models, Serving
from rdk.vllm import layers, metrics, seeds, watching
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
        engine = VllmEngine(worker, records=options.record is not None)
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

    _runtime: Runtime  # from `attach` on

    def __init__(self, worker: Any, records: bool) -> None:
        self._worker, self._runner, self._records = worker, worker.model_runner, records
        self._speculator = speculator = self._runner.speculator
        spec, target = worker.speculative_config, worker.model_config
        self._step, self._is_serving = DraftStep(speculator), False
        draft = model_reference(spec.draft_model_config.model)
        self.models = Models(model_reference(target.model), draft, kind_of(spec.method))
        self._steps: int = speculator.num_speculative_steps
        chain = f"{self._steps}/1/{self._steps + 1}"
        self.serving = Serving(chain, None, target.trust_remote_code, engine="vllm")
        self.draft_revision: str | None = spec.revision
        self.ranks: list[int] = get_tp_group().ranks
        self.samples_drafts: bool = speculator.use_draft_logits
        self.has_metrics = get_tp_group().rank_in_group == 0 and metrics.publish()
        self.device: torch.device = worker.device
        self.slots: int = self._runner.max_num_reqs
        self._step.check(output := self.output_layer())
        self.head_shape, self.target_rows = (len(output), output.dim), len(output.target or ())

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

    def attach(self, runtime: Runtime) -> None:
        self._runtime, worker = runtime, self._worker
        self._step.attach(runtime)
        if runtime.head is not None:  # else the drafts are stock's, and so are the answers
            seeds.keep(self._runner)
        watching.cycles(self._runner, runtime, lambda: self._is_serving)
        worker.rdk_status = self._status
        for name in ("sleep", "reload_weights", "update_weights", "shutdown"):
            ahead_of(worker, name, runtime.weights_changing)
        for name in ("reload_weights", "finish_weight_update"):
            after(worker, name, lambda *_, **__: runtime.weights_changed())

    @torch.inference_mode()
    def _status(self) -> dict[str, Any]:
        """Up to date, though an engine in its caller's process is never seen to be idle."""
        self._runtime.idle()
        return self._runtime.status.to_json()

    def probe(self, states: Tensor) -> bool:
        """With a dummy batch, which replays the graphs that vLLM will serve by."""
        before = self._runtime.steps()
        self._runner._dummy_run(self._runner.decode_query_len, uniform_decode=True)
        self._runtime.check_drafted(before, self._steps)
        return True

    def start_watching(self) -> None:
        """Only now: vLLM warms up with made-up requests, which must not be counted or learnt."""
        self._is_serving = True
        watching.idling(self._runner, self._runtime.idle)
        if self._records:
            answers = watching.Answers(self._runner, self._runtime.answered)

            @torch.inference_mode()
            def flush() -> None:
                answers.count()
                self._runtime.flush()

            watching.stopping(self._worker, flush)
            self._worker.rdk_flush = flush
