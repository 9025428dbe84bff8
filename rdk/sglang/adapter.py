"""Every name of SGLang's draft worker and scheduler that RDK relies on, in 1.0.1 and 0.5.23.

`plugin` has those of the server's arguments, `proposal` those of the draft step's top-k, and
`context` those of the requests' tokens.
"""

import re
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from sglang.srt.runtime_context import get_model, get_parallel, get_spec
from torch import Tensor

from rdk.drafters.kinds import MTP
from rdk.errors import RdkError
from rdk.files import model_reference
from rdk.heads.head import Head
from rdk.logit_transform import LogitTransform
from rdk.output_layer import OutputLayer, Shard, row_ids
from rdk.serving.engine import Cycle, Options
from rdk.serving.install import install
from rdk.sglang.context import Follower
from rdk.sglang.flags import with_token_map
from rdk.sglang.hooks import after, around
from rdk.sglang.proposal import Proposal, accept_proposals
from rdk.store.manifest import Models, Serving

_AMX = "use_intel_amx_backend"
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
    after(scheduler, "init_memory_pools", lambda _: install(options, SGLangEngine(scheduler)))
    original(scheduler)
    worker = scheduler.draft_worker.draft_worker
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
        tree = f"{self.steps}/{self.topk}/{spec.speculative_num_draft_tokens}"
        self.serving = Serving(tree, None, model.trust_remote_code)
        self.draft_revision: str | None = spec.speculative_draft_model_revision
        self.is_first_rank: bool = get_parallel().tp_rank == 0
        self.samples_drafts: bool = spec.speculative_use_rejection_sampling

    @cached_property
    def _follower(self) -> Follower:
        return Follower(self._worker, self._worker.target_worker.model_config.vocab_size, self.topk)

    def output_layer(self) -> OutputLayer:
        layer, target = getattr(self._model, "lm_head", None), self._worker.target_worker
        if not hasattr(layer, "shard_indices") or not hasattr(self._model, "logits_processor"):
            raise RdkError(f"{type(self._model).__name__} has no plain head for RDK to replace")
        size = target.model_config.vocab_size
        theirs = getattr(target.model_runner.model, "lm_head", None)
        # A draft that shares the target's weight shares its packing too, though not its scales.
        shared = getattr(theirs, "weight", None) is getattr(layer, "weight", None)
        own, targets = _plain(layer, size), _plain(theirs, size)
        if own is None or (shared and targets is None):
            raise RdkError("RDK needs the head's weights unquantised, and not repacked")
        ids = getattr(self._model, "hot_token_id", None)
        d2t = None if ids is None else ids.cpu() - torch.arange(len(ids))
        ids = row_ids(d2t, own.shard.total if own.shard else len(own), size, "the draft")
        processor = self._model.logits_processor
        scale, cap = processor.logit_scale or 1.0, processor.final_logit_softcapping or None
        targets = None if ids is None else targets
        return replace(own, token_ids=ids, transform=LogitTransform(scale, cap), target=targets)

    def draft_with(self, head: Head) -> None:
        from sglang.srt.speculative import eagle_worker_v2

        follower = self._follower if head.takes_context else None

        def draft(hidden: Tensor, *_: object, **__: object) -> Tensor | Proposal:
            now = head.given(follower.context()) if follower else head
            if not self.samples_drafts:
                return Proposal(*now.topk(hidden, self.topk), head.vocab_size)
            # The verifier needs the whole distribution. SGLang's checks take -inf for an overflow.
            return now.probs(hidden).log().clamp(min=-1e30)

        if not self.samples_drafts:
            accept_proposals(eagle_worker_v2)
        self._model.logits_processor._get_logits = torch.compiler.disable(draft)

    def after_weight_updates(self, hook: Callable[[], str | None]) -> None:
        from sglang.srt.managers.scheduler_components import weight_updater

        def amend(reply: Any, *_: object) -> None:
            if remark := hook():
                reply.message = f"{reply.message} {remark}"

        for name in _WEIGHT_UPDATES:
            after(weight_updater.SchedulerWeightUpdaterManager, name, amend)

    def watch_drafts(
        self, on_states: Callable[[int, Tensor], None], on_cycle: Callable[[Cycle], None]
    ) -> None:
        worker, processor = self._worker, self._model.logits_processor
        depth, eager, history = 0, list[Tensor](), self._follower.history

        def drafting(original: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            depth = 1
            try:
                return original(*args, **kwargs)
            finally:
                depth = 0

        def seen(_: object, hidden: Tensor, *args: object, **kwargs: object) -> None:
            nonlocal depth
            if depth and len(hidden):
                on_states(depth, hidden.view(-1, self.topk, hidden.shape[1]))
                depth += 1
            elif hidden.is_cuda and torch.cuda.is_current_stream_capturing():
                on_states(0, hidden[:, None])  # the graph has picked each request's last token
            else:
                eager[:] = [hidden]

        def extending(original: Any, batch: Any, result: Any, **kwargs: Any) -> None:
            eager.clear()
            original(batch, result, **kwargs)
            if eager and batch.reqs:
                rows = eager.pop().unflatten(0, (len(batch.reqs), -1))
                on_states(0, rows.take_along_dim(result.accept_lens.long()[:, None, None] - 1, 1))
            if requests := [request.rid for request in batch.reqs]:
                chosen = result.next_token_ids.view(len(requests), -1)[:, 0]
                on_cycle(Cycle(requests, chosen, history.context(batch.req_pool_indices)))

        around(worker, "draft_forward", drafting)
        after(processor, "_get_logits", torch.compiler.disable(seen))
        around(worker, "_draft_extend_for_decode", extending)

    def watch_requests(
        self,
        on_answer: Callable[[list[int]], None],
        on_idle: Callable[[], None],
        on_flush: Callable[[], None],
    ) -> None:
        def processed(_: object, batch: Any, *args: object, **kwargs: object) -> None:
            for request in batch.reqs:
                # Overlapped scheduling shows a finished request once more.
                if request.finished() and not hasattr(request, "_rdk_counted"):
                    request._rdk_counted = True
                    on_answer(list(request.output_ids_through_stop))

        after(self._scheduler, "process_batch_result", processed)
        after(self._scheduler, "on_idle", lambda *_: on_idle())
        after(self._scheduler, "flush_cache", lambda *_, **__: on_flush())

        def serving(original: Callable[[], None]) -> None:
            # A signal to the whole group of processes would end this one with no word.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
            try:
                original()
            except (KeyboardInterrupt, SystemExit):  # after any other, the device may hang
                on_flush()
                raise
            on_flush()

        around(self._scheduler, "run_event_loop", serving)


def _plain(layer: Any, vocab_size: int) -> OutputLayer | None:
    """This rank's rows of one of SGLang's heads, unless they are quantised or repacked."""
    from sglang.srt.distributed import tensor_model_parallel_all_gather

    weight, place = getattr(layer, "weight", None), getattr(layer, "shard_indices", None)
    if weight is None or not place or hasattr(layer, "weight_scale") or getattr(layer, _AMX, False):
        return None
    start, end = place.org_vocab_start_index, place.org_vocab_end_index  # SGLang pads past them
    shard = Shard(start, layer.org_vocab_size, tensor_model_parallel_all_gather)
    output = OutputLayer(weight.data[: end - start], vocab_size)
    return replace(output, shard=shard) if layer.tp_size > 1 else output
