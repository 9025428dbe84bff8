"""Gemma 4's assistants, which read the target's KV cache and keep none of their own."""

from typing import Any

from sglang.srt.speculative import frozen_kv_mtp_worker_v2

from rdk.drafters.kinds import MTP
from rdk.errors import RdkError
from rdk.sglang import proposal
from rdk.sglang.workers.tree import Tree


class FrozenKV(Tree):
    """With no cache to bring up to date, the whole draft is made just before it is verified."""

    workers = ("FrozenKVMTPWorkerV2",)
    steps_ahead = 0

    def __init__(self, worker: Any) -> None:
        super().__init__(worker, frozen_kv_mtp_worker_v2)
        self.kind, self.samples_drafts = MTP, False
        (model,) = self._models
        if getattr(model, "use_ordered_embeddings", False):
            scored = model.centroid_intermediate_top_k * model.vocab_size_per_centroid
            raise RdkError(
                f"this assistant has a sparse head of its own: its centroids choose {scored:,} of "
                f"the {self.vocab_size:,} tokens to score. That leaves no full head for RDK to "
                "replace, so serve it without RDK's flags"
            )
        proposal.accept_in(frozen_kv_mtp_worker_v2, "fast_topk", *proposal.DEBUGGING)
