"""EAGLE, EAGLE-3, a single MTP layer and a standalone drafter."""

from typing import Any

import torch
from sglang.srt.speculative import eagle_worker_v2
from torch import Tensor

from rdk.errors import RdkError
from rdk.serving.engine import Options
from rdk.serving.hooks import after
from rdk.sglang import proposal
from rdk.sglang.workers.tree import Tree


class Eagle(Tree):
    """A draft's first step ends the cycle before, as the drafter catches up with the target."""

    workers = ("EAGLEWorkerV2", "StandaloneWorkerV2")
    steps_ahead = 1

    def __init__(self, worker: Any) -> None:
        super().__init__(worker, eagle_worker_v2)
        self._worker = worker.draft_worker
        self._caught_up: Tensor | None = None  # the states of every verified token
        proposal.accept_in(eagle_worker_v2, *proposal.UNPACKERS)

    @classmethod
    def prepare(cls, options: Options) -> None:
        def forget_map(_: None, worker: Any) -> None:
            worker.hot_token_id = None

        if options.head:  # it gives the target's ids, so the worker must not prune rows or map ids
            worker_class = eagle_worker_v2.EagleDraftWorker
            worker_class.init_token_map = lambda worker: forget_map(None, worker)
            after(worker_class, "init_lm_head", forget_map)

    def check_started(self) -> None:
        super().check_started()
        runtime = getattr(self._worker, "draft_runtime", None)
        if runtime is not getattr(type(self._worker), "draft_runtime", None):
            raise RdkError(f"SGLang's fused {type(runtime).__name__} would bypass RDK's head")

    def _report(self, hidden: Tensor) -> None:
        if self._depth is not None:
            super()._report(hidden)
        elif hidden.is_cuda and torch.cuda.is_current_stream_capturing():
            self._runtime.note(hidden, self._context())  # the graph has picked the last tokens
        else:
            self._caught_up = hidden

    def _verified(self, batch: Any, result: Any) -> None:
        super()._verified(batch, result)
        self._caught_up = None

    def _end_extension(self, batch: Any, result: Any) -> None:
        if self._caught_up is not None and batch.reqs:
            rows = self._caught_up.unflatten(0, (len(batch.reqs), -1))
            last = result.accept_lens.long()[:, None, None] - 1
            self._slots = batch.req_pool_indices
            self._runtime.note(rows.take_along_dim(last, 1)[:, 0], self._context())
        super()._end_extension(batch, result)
