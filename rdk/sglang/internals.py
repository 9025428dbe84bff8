"""Every name of SGLang's draft worker and scheduler that RDK relies on, in 1.0.1 and 0.5.23.

`plugin` has those of the server's arguments, and `proposal` those of the draft step's top-k.
"""

import asyncio
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.runtime_context import get_model, get_parallel, get_spec
from torch import Tensor

from rdk.errors import RdkError
from rdk.heads.base import Head
from rdk.logits import Shaping
from rdk.manifest import Algorithm, Serving
from rdk.models.drafter import OutputLayer
from rdk.models.eagle3 import row_ids
from rdk.sglang.hooks import after, around
from rdk.sglang.proposal import Proposal, accept_proposals

_WORKERS = ("EagleDraftWorker", "StandaloneDraftWorker")
_WEIGHT_UPDATES = (
    *(f"update_weights_from_{source}" for source in ("disk", "distributed", "tensor", "ipc")),
    "end_weight_update",
)


def flush_if_alive(engine: Any) -> None:
    engine.loop.run_until_complete(asyncio.wait_for(engine.tokenizer_manager.flush_cache(), 60))


@dataclass(frozen=True)
class Shard:
    """This rank's rows of the draft head."""

    weight: Tensor
    start: int
    gather: Callable[[Tensor], Tensor] | None  # along the last axis, if there are other ranks


class Server:
    """A scheduler, in its own process, before it loads any model."""

    def __init__(self, scheduler: Any) -> None:
        spec, model = get_spec(), get_model()
        self._scheduler = scheduler
        self.token_map: str | None = spec.speculative_token_map
        self._algorithm: Algorithm = spec.speculative_algorithm
        self.target: str = model.model_path
        self.draft: str = spec.speculative_draft_model_path or model.model_path
        self.steps: int = spec.speculative_num_steps
        self.topk: int = spec.speculative_eagle_topk
        self.draft_revision: str | None = spec.speculative_draft_model_revision
        tree = f"{self.steps}/{self.topk}/{spec.speculative_num_draft_tokens}"
        self.serving = Serving(tree, None, model.trust_remote_code)
        if getattr(model, "is_startup_weight_load_overlap", False):
            raise RdkError(
                "RDK's heads need the weights before graph capture, not loaded beside it"
            )

    def prepare(self, *, own_head: bool, on_ready: Callable[[], None]) -> None:
        """`on_ready` is called when the drafter has its weights and no graph is captured yet."""
        from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker

        def forget_map(_: None, worker: Any) -> None:
            worker.hot_token_id = None

        def ready(*_: object) -> None:
            if type(self._worker).__name__ not in _WORKERS:
                raise RdkError(f"RDK does not run in {type(self._scheduler.draft_worker).__name__}")
            on_ready()

        after(self._scheduler, "init_memory_pools", ready)
        if own_head:  # it gives the target's ids, so the worker must not prune rows or map ids
            EagleDraftWorker.init_token_map = lambda worker: forget_map(None, worker)
            after(EagleDraftWorker, "init_lm_head", forget_map)

    def check_not_bypassed(self) -> None:
        """Once all graphs are captured."""
        runtime = getattr(self._worker, "draft_runtime", None)
        if runtime is not getattr(type(self._worker), "draft_runtime", None):
            raise RdkError(f"SGLang's fused {type(runtime).__name__} would bypass RDK's head")

    @property
    def algorithm(self) -> Algorithm:
        """SGLang calls a model's own MTP layer EAGLE, once it has read its arguments."""
        is_mtp = self.draft == self.target or re.search("MTP|NextN", type(self._model).__name__)
        return "NEXTN" if self._algorithm == "EAGLE" and is_mtp else self._algorithm

    @property
    def is_first_rank(self) -> bool:
        return bool(get_parallel().tp_rank == 0)

    @property
    def _worker(self) -> Any:
        return getattr(self._scheduler.draft_worker, "draft_worker", None)

    @property
    def _model(self) -> Any:
        return self._worker.draft_runner.model

    def shard(self) -> Shard:
        from sglang.srt.distributed import tensor_model_parallel_all_gather

        layer = getattr(self._model, "lm_head", None)
        if not hasattr(layer, "shard_indices") or not hasattr(self._model, "logits_processor"):
            raise RdkError(f"{type(self._model).__name__} has no plain head for RDK to replace")
        weight: Tensor | None = getattr(layer, "weight", None)
        target_layer = getattr(self._worker.target_worker.model_runner.model, "lm_head", None)
        # A draft that shares the target's weight shares its packing too, though not its scales.
        owners = [
            layer,
            *([target_layer] if getattr(target_layer, "weight", None) is weight else []),
        ]
        if (
            weight is None
            or not weight.is_floating_point()
            or weight.element_size() < 2
            or any(
                hasattr(x, "weight_scale") or getattr(x, "use_intel_amx_backend", 0) for x in owners
            )
        ):
            raise RdkError(
                "RDK needs the draft head's weights as they are, not quantised or repacked"
            )
        indices = layer.shard_indices  # type: ignore[union-attr]
        rows = indices.org_vocab_end_index - indices.org_vocab_start_index  # SGLang pads past them
        gather = tensor_model_parallel_all_gather if layer.tp_size > 1 else None  # type: ignore[union-attr]
        return Shard(weight.data[:rows], indices.org_vocab_start_index, gather)

    def output_layer(self, *, whole: bool) -> OutputLayer:
        """With this rank's rows as its weight, or with the `whole` of it, gathered from all."""
        shard, layer, processor = self.shard(), self._model.lm_head, self._model.logits_processor
        size, rows = self._worker.target_worker.model_config.vocab_size, layer.org_vocab_size
        weight = shard.weight
        if whole and shard.gather:
            weight = shard.gather(layer.weight.data.T.contiguous()).T[:rows].contiguous()
        ids = getattr(self._model, "hot_token_id", None)
        d2t = None if ids is None else ids.cpu() - torch.arange(len(ids))
        shaping = Shaping(processor.logit_scale or 1.0, processor.final_logit_softcapping or None)
        return OutputLayer(weight, size, row_ids(d2t, rows, size, self.draft), shaping)

    def draft_with(self, head: Head) -> None:
        from sglang.srt.speculative import eagle_worker_v2

        def log_probs(hidden: Tensor, *_: object, **__: object) -> Tensor:
            # SGLang's checks take -inf for an overflow. This is as good as zero.
            return head.probs(hidden).log().clamp(min=-1e30)

        def proposal(hidden: Tensor, *_: object, **__: object) -> Proposal:
            return Proposal(*head.topk(hidden, self.topk), head.vocab_size)

        # Under rejection sampling, the verifier needs the whole distribution of each draft.
        sampled = get_spec().speculative_use_rejection_sampling
        if not sampled:
            accept_proposals(eagle_worker_v2)
        self._model.logits_processor._get_logits = torch.compiler.disable(
            log_probs if sampled else proposal
        )

    def after_weight_updates(self, hook: Callable[[], str | None]) -> None:
        """What `hook` returns is added to the update's reply."""
        from sglang.srt.managers.scheduler_components import weight_updater

        def amend(reply: Any, *_: object) -> None:
            if remark := hook():
                reply.message = f"{reply.message} {remark}"

        for name in _WEIGHT_UPDATES:
            after(weight_updater.SchedulerWeightUpdaterManager, name, amend)

    def watch_drafts(
        self, on_states: Callable[[int, Tensor], None], on_cycle: Callable[[list[str]], None]
    ) -> None:
        """`on_states(depth, [requests, n, d])` may run inside a CUDA graph, with padding at the
        end. `on_cycle` gets the ids of the real requests, once the states of all depths are in."""
        worker, processor = self._worker, self._model.logits_processor
        depth, eager = 0, list[Tensor]()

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
            on_cycle([request.rid for request in batch.reqs])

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
