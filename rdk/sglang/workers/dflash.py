"""DFlash, which drafts a whole block in one pass, and DFlash2, which then picks a path in it."""

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from sglang.srt.runtime_context import get_exec
from sglang.srt.speculative import dflash_worker_v2
from torch import Tensor

from rdk.errors import RdkError
from rdk.heads.head import Head
from rdk.output_layer import OutputLayer
from rdk.serving.engine import Options
from rdk.serving.hooks import after, around
from rdk.sglang import layers
from rdk.sglang.workers.drafting import Drafting


class _Shaping(NamedTuple):
    """What a `LogitsProcessor` would say. These drafters have none."""

    logit_scale: float
    final_logit_softcapping: float | None


class DFlash(Drafting):
    workers = ("DFlashWorkerV2",)
    kind = "DFLASH"

    def __init__(self, worker: Any) -> None:
        super().__init__(worker)
        runner = worker.draft_model_runner
        self._worker, self._model, self.steps = worker, worker.draft_model, worker.block_size - 1
        self._has_drafted = False
        _refuse_other_variants(worker)
        around(worker, "forward_batch_generation", self._generate)
        # The slots are the batch's, but in a graph they are the buffer that each replay fills.
        after(runner, "forward", lambda _, batch, *a, **k: self._note_slots(batch))
        runner.capture_tail_hooks.append(lambda _, out, batch, tokens: self._note_slots(batch))
        if worker.selector is not None:
            around(self._model, "compute_candidates", self._candidates)
            return
        around(worker, "_greedy_sample_from_vocab_parallel_head", self._best)
        around(worker, "_maybe_build_draft_sampler", self._sampler)
        after(dflash_worker_v2._DflashDraftSampler, "__call__", self._sampled_by_sglang)

    @classmethod
    def prepare(cls, options: Options) -> None:
        # On Blackwell, one kernel would do the work of both the head and the selector.
        os.environ["SGLANG_DISABLE_DFLASH2_FUSED_SELECT"] = "1"

    def output_layer(self) -> OutputLayer:
        theirs = self._targets_layer()
        layer, config = getattr(self._model, "own_lm_head", None), self._model.draft_config
        shaping = _Shaping(config.output_multiplier, config.final_logit_softcapping)
        return layers.output_layer(layer or theirs, theirs, shaping, None, self.vocab_size)

    def probe(self, states: Tensor) -> bool:
        """As the tail of a draft's graph runs. Without a sampler, SGLang picks the drafts in the
        midst of a cycle, and only the first cycle can tell."""
        if (sampler := self._worker._draft_sampler) is None:
            return True
        zeros = torch.zeros(self.steps + 1, dtype=torch.long, device=self.device)
        batch = SimpleNamespace(input_ids=zeros, req_pool_indices=zeros[:1])
        output = dflash_worker_v2.LogitsProcessorOutput(None, hidden_states=states[zeros])
        self._slots, self._has_drafted = zeros[:1], False
        with torch.inference_mode():
            dflash_worker_v2.make_draft_sampler_capture_hook(sampler)(None, output, batch, 0)
        return self._has_drafted

    def _generate(self, original: Callable[..., Any], batch: Any, *a: Any, **k: Any) -> Any:
        is_prefill = batch.forward_mode.is_extend() or batch.is_extend_in_batch
        result = original(batch, *a, **k)
        if is_prefill:
            self._prefilled(batch, result.next_token_ids)
        else:
            self._verified(batch, result)
            self._end_cycle(batch)
        return result

    def _note_slots(self, batch: Any) -> None:
        self._slots = batch.req_pool_indices

    def _head_for(self, hidden: Tensor) -> Head | None:
        """For [requests × steps, d] states, which it reports."""
        self._has_drafted = True
        return self._runtime.draft(hidden, self._context(is_block=True))

    def _best(self, original: Callable[..., Any], *, hidden_states: Tensor, **kwargs: Any) -> Any:
        if (head := self._head_for(hidden_states)) is None:
            return original(hidden_states=hidden_states, **kwargs)
        return head.argmax(hidden_states)

    def _candidates(self, original: Callable[..., Any], hidden: Tensor) -> Any:
        if (head := self._head_for(hidden)) is None:
            return original(hidden)
        logits, ids = head.top_logits(hidden, self._worker.selector.top_k)
        return ids, logits

    def _sampler(self, original: Callable[[], Any]) -> Any:
        """SGLang's own would stay outside the graph for a quantised head."""
        if self._runtime.head is None:
            return original()
        requests = max(get_exec().graph.cuda_graph_config.decode.bs)
        out = torch.empty(requests * self.steps, dtype=torch.long, device=self.device)
        return _Sampler(self._worker._greedy_sample_from_vocab_parallel_head, self.steps, out)

    def _sampled_by_sglang(self, _: None, sampler: Any, hidden: Tensor, *args: Any) -> None:
        self._runtime.note(_drafting_rows(hidden, self.steps), self._context(is_block=True))


class _Sampler(NamedTuple):
    """The tail of a draft's graph. The worker reads the drafts from `out` after each replay."""

    best: Callable[..., Tensor]
    steps: int
    out: Tensor

    def prepare_step(self, **_: Any) -> None:
        """Greedy drafts need nothing of a request's sampling parameters."""

    def __call__(self, hidden: Tensor, *_: Any) -> None:
        tokens = self.best(hidden_states=_drafting_rows(hidden, self.steps))
        self.out[: len(tokens)] = tokens


def _drafting_rows(hidden: Tensor, steps: int) -> Tensor:
    """[requests × steps, d]. A block's first row is the token that the target has just written."""
    return torch.unflatten(hidden, 0, (-1, steps + 1))[:, 1:].flatten(0, 1)


def _refuse_other_variants(worker: Any) -> None:
    if worker.block_size < 2:
        raise RdkError("a block of one token drafts nothing, so there is no head to replace")
    if worker._is_domino:
        raise RdkError("RDK cannot serve a Domino draft, which reads the head's rows by itself")
    if worker.lilicorr is not None:
        raise RdkError("RDK cannot serve a LiLiCorr draft, which sums over every token's logit")
