"""Multi-layer EAGLE: an MTP layer for each step, as in MiMo-V2, GigaChat and Step-3.5."""

from typing import Any

import torch
from sglang.srt.speculative import multi_layer_eagle_draft_extend_cuda_graph_runner as graphs
from sglang.srt.speculative import multi_layer_eagle_worker_v2
from torch import Tensor

from rdk.errors import RdkError
from rdk.output_layer import OutputLayer
from rdk.serving.runtime import Runtime
from rdk.sglang import proposal
from rdk.sglang.workers.stepwise import Stepwise


class MultiLayer(Stepwise):
    """Every layer catches up with the target at the end of a cycle, and drafts its step there."""

    workers = ("MultiLayerEagleWorkerV2",)

    def __init__(self, worker: Any) -> None:
        super().__init__(worker, worker.draft_worker.draft_runner_list)
        if self.topk > 1:
            raise RdkError("multi-layer EAGLE drafts a chain: give --speculative-eagle-topk 1")
        if multi_layer_eagle_worker_v2.require_gathered_buffer():
            raise RdkError(
                "with this layout of ranks, multi-layer EAGLE runs its head on every verified "
                "token, and RDK's head takes only each request's last: use plain tensor parallelism"
            )
        self._is_cycle = False  # and not a prefill
        proposal.accept_in(multi_layer_eagle_worker_v2, "fast_topk", *proposal.DEBUGGING)
        proposal.accept_in(graphs, "fast_topk")

    def output_layer(self) -> OutputLayer:
        first, *others = (model.lm_head for model in self._models)
        if not all(_is_same(first, other) for other in others):
            raise RdkError(
                f"the layers of this {type(self._models[0]).__name__} have different heads, and "
                "RDK fits one head for all steps: serve it without RDK's flags, or with "
                "--speculative-num-steps 1 --speculative-num-draft-tokens 2"
            )
        return super().output_layer()

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        # Each step may be a graph of its own, so the draft so far must lie outside them all.
        shape = self.slots, self.steps
        with torch.inference_mode(False):
            self._drafted = torch.zeros(shape, dtype=torch.int32, device=self.device)

    def _begin_step(self, model: int, ids: Tensor, batch: Any) -> None:
        batch.return_logprob = False  # else it would score a whole prompt, and drop the result
        is_cycle = batch.forward_mode.is_draft_extend_v2()
        self._is_cycle, self._branch = is_cycle, None
        if model:
            # The step before has drafted this one's last input, whether by the top or by sampling.
            last = batch.spec_info.select_index if is_cycle else batch.extend_seq_lens.cumsum(0) - 1
            self._drafted[self._slots, model - 1] = ids[last].int()
            self._branch = self._drafted[self._slots, :model]

    def _report(self, hidden: Tensor) -> None:
        if self._is_cycle:
            self._runtime.note(hidden, self._context(self._branch))


def _is_same(layer: Any, other: Any) -> bool:
    if hasattr(layer, "weight") and layer.weight is other.weight:
        return True
    return all(map(torch.equal, layer.parameters(), other.parameters()))
