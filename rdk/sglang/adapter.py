"""The names of SGLang's draft worker and scheduler that RDK relies on, in 1.0.1 and 0.5.23.

`plugin` has those of the server's arguments, `proposal` those of the draft step's top-k, `context`
those of the requests' tokens, and `watching` those of what happens while it serves.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from sglang.srt.runtime_context import get_model, get_observability, get_parallel, get_spec
from torch import Tensor

from rdk.drafters.kinds import MTP
from rdk.errors import RdkError
from rdk.files import model_reference
from rdk.heads.head import Head
from rdk.output_layer import OutputLayer
from rdk.serving.engine import OnCycle, OnStates, Options
from rdk.serving.hooks import after, around
from rdk.serving.install import installed
from rdk.sglang import layers, watching
from rdk.sglang.context import Follower
from rdk.sglang.flags import with_token_map
from rdk.sglang.proposal import Proposal, accept_proposals
from rdk.store.manifest import Models, Serving

_WORKERS = ("EagleDraftWorker", "StandaloneDraftWorker")
_WEIGHT_UPDATES = (
    *(f"update_weights_from_{source}" for source in ("disk", "distributed", "tensor", "ipc")),
    "end_weight_update",
)


def init_model_worker(original: Callable[..., None], scheduler: Any, options: Options) -> None:
    """The step in which the scheduler loads its models and captures their graphs."""
    from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker

    if getattr(get_model(), "is_startup_weight_load_overlap", False):
        raise RdkError("RDK's heads need the weights before graph capture, not loaded beside it")
    options = with_token_map(options, get_spec().speculative_token_map)

    def forget_map(_: None, worker: Any) -> None:
        worker.hot_token_id = None

    if options.head:  # it gives the target's ids, so the worker must not prune rows or map ids
        EagleDraftWorker.init_token_map = lambda worker: forget_map(None, worker)
        after(EagleDraftWorker, "init_lm_head", forget_map)
    with ExitStack() as starting:

        def size_caches(original: Callable[[], None]) -> None:
            engine = SGLangEngine(scheduler)
            starting.enter_context(installed(options, engine, original))

        around(scheduler, "init_memory_pools", size_caches)
        original(scheduler)
        _refuse_fused_drafts(scheduler.draft_worker.draft_worker)


def _refuse_fused_drafts(worker: Any) -> None:
    runtime = getattr(worker, "draft_runtime", None)
    if runtime is not getattr(type(worker), "draft_runtime", None):
        raise RdkError(f"SGLang's fused {type(runtime).__name__} would bypass RDK's head")


class SGLangEngine:
    """See `serving.engine.Engine`."""

    def __init__(self, scheduler: Any) -> None:
        spec, model = get_spec(), get_model()
        self._scheduler = scheduler
        if type(getattr(scheduler.draft_worker, "draft_worker", None)).__name__ not in _WORKERS:
            raise RdkError(f"RDK does not run in {type(scheduler.draft_worker).__name__}")
        self._worker = scheduler.draft_worker.draft_worker
        self._model, kind = self._worker.draft_runner.model, spec.speculative_algorithm
        if kind == "EAGLE" and re.search("MTP|NextN", type(self._model).__name__):
            kind = MTP  # SGLang forgets the difference as it reads its arguments
        paths = (model.model_path, spec.speculative_draft_model_path or model.model_path)
        self.models = Models(model_reference(paths[0]), model_reference(paths[1]), kind)
        self.steps, self.topk = spec.speculative_num_steps, spec.speculative_eagle_topk
        self.steps_ahead = 1
        tree = f"{self.steps}/{self.topk}/{spec.speculative_num_draft_tokens}"
        self.serving = Serving(tree, None, model.trust_remote_code)
        self.draft_revision: str | None = spec.speculative_draft_model_revision
        self.is_first_rank: bool = get_parallel().tp_rank == 0
        self.samples_drafts: bool = spec.speculative_use_rejection_sampling
        self.fixed_shape = not getattr(spec, "speculative_adaptive", False)
        self.has_metrics: bool = self.is_first_rank and get_observability().enable_metrics
        runner = self._worker.draft_runner
        self._probed: list[object] | None = None
        self.device = torch.device(runner.device)
        rows = self._worker.target_worker.model_config.vocab_size // get_parallel().tp_size
        self.head_shape: tuple[int, int] = rows, runner.model_config.hidden_size

    @cached_property
    def _follower(self) -> Follower:
        return Follower(self._worker, self._worker.target_worker.model_config.vocab_size, self.topk)

    def output_layer(self) -> OutputLayer:
        layer, target = getattr(self._model, "lm_head", None), self._worker.target_worker
        if not hasattr(layer, "shard_indices") or not hasattr(self._model, "logits_processor"):
            raise RdkError(f"{type(self._model).__name__} has no plain head for RDK to replace")
        theirs = getattr(target.model_runner.model, "lm_head", None)
        processor, ids = self._model.logits_processor, getattr(self._model, "hot_token_id", None)
        return layers.output_layer(layer, theirs, processor, ids, target.model_config.vocab_size)

    def draft_with(self, head: Head) -> None:
        from sglang.srt.speculative import eagle_worker_v2

        follower = self._follower if head.takes_context else None

        def draft(hidden: Tensor, *_: object, **__: object) -> Tensor | Proposal:
            now = head.given(follower.context()) if follower else head
            result: Tensor | Proposal
            if self.samples_drafts:
                # The verifier needs it whole. SGLang's checks would take -inf for an overflow.
                result = now.probs(hidden).log().clamp(min=-1e30)
            else:
                result = Proposal(*now.topk(hidden, self.topk), head.vocab_size)
            if self._probed is not None:
                self._probed.append(result)
            return result

        if not self.samples_drafts:
            accept_proposals(eagle_worker_v2)
        self._model.logits_processor._get_logits = torch.compiler.disable(draft)

    def probe(self, states: Tensor) -> bool:
        from sglang.srt.layers.logits_processor import LogitsMetadata
        from sglang.srt.model_executor.forward_batch_info import ForwardMode

        zeros = torch.zeros(len(states), dtype=torch.long, device=states.device)
        batch, self._probed = LogitsMetadata(ForwardMode.DECODE), []
        batch.req_pool_indices = zeros
        output = self._model.logits_processor(zeros, states, self._model.lm_head, batch)
        ours, self._probed = self._probed, None
        return any(output.next_token_logits is logits for logits in ours)

    def describe(self, hook: Callable[[], dict[str, Any]]) -> None:
        def at_start(info: dict[str, Any]) -> None:
            info["rdk"] = {key: hook()[key] for key in ("head", "rank", "bundle")}

        def live(reply: Any, *_: object) -> None:
            reply.internal_state["rdk"] = hook()

        after(self._scheduler, "get_init_info", at_start)
        after(self._scheduler, "get_internal_state", live)

    def watch_weights(self, before: Callable[[], None], changed: Callable[[], str | None]) -> None:
        from sglang.srt.managers.scheduler_components import weight_updater

        def touching(original: Callable[..., Any], *args: Any) -> Any:
            before()
            return original(*args)

        def amend(reply: Any, *_: object) -> None:
            if remark := changed():
                reply.message = f"{reply.message} {remark}"

        manager = weight_updater.SchedulerWeightUpdaterManager
        for name in (*_WEIGHT_UPDATES, "release_memory_occupation"):
            around(manager, name, touching)
        for name in _WEIGHT_UPDATES:
            after(manager, name, amend)

    def watch_drafts(self, on_states: OnStates, on_cycle: OnCycle, with_context: bool) -> None:
        follower = self._follower if with_context else None
        watching.drafts(self._worker, self.topk, follower, on_states, on_cycle)

    def watch_results(
        self, on_accepted: Callable[[list[int]], None], on_idle: Callable[[], None]
    ) -> None:
        watching.results(self._scheduler, on_accepted, on_idle)

    def watch_requests(
        self,
        on_answer: Callable[[list[int]], None],
        on_idle: Callable[[], None],
        on_flush: Callable[[], None],
    ) -> None:
        watching.requests(self._scheduler, on_answer, on_idle, on_flush)
