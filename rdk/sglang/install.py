"""Putting a head into SGLang's draft worker, in the scheduler's process."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative import eagle_worker_v2
from torch import Tensor

from rdk.errors import RdkError
from rdk.heads.base import Head
from rdk.heads.loading import load_head
from rdk.heads.prior import PriorHead
from rdk.maps.checks import load_map, load_probs
from rdk.sglang.flags import Flags
from rdk.sglang.proposal import Proposal, accept_proposals

logger = logging.getLogger(__name__)

_WORKERS = ("EagleDraftWorker", "StandaloneDraftWorker")


@contextmanager
def installing(flags: Flags, speculative_worker: Any) -> Iterator[None]:
    """Wraps the step in which the draft worker applies its token map and gets its head's weights."""
    worker = getattr(speculative_worker, "draft_worker", None)
    if type(worker).__name__ not in _WORKERS:
        raise RdkError(f"RDK's heads do not run in {type(speculative_worker).__name__}")
    # Our heads give the target's ids, so the worker must neither prune rows nor translate ids.
    worker.init_token_map = lambda: setattr(worker, "hot_token_id", None)
    yield

    model = worker.draft_runner.model
    head = _make_head(flags, _head_weight(model, worker.target_worker.model_config.vocab_size))
    if get_spec().speculative_use_rejection_sampling:
        # The verifier needs the whole distribution that each draft was sampled from.
        model.logits_processor._get_logits = lambda hidden, *_, **__: _log_probs(head, hidden)
    else:
        accept_proposals(eagle_worker_v2)
        model.logits_processor._get_logits = lambda hidden, *_, **__: Proposal(
            *head.topk(hidden, worker.topk), head.vocab_size
        )
    logger.info(
        "RDK drafts with %s: %.1f MB a step", type(head).__name__, head.bytes_per_step / 1e6
    )


def _head_weight(model: Any, vocab_size: int) -> Tensor:
    processor = getattr(model, "logits_processor", None)
    weight: Tensor | None = getattr(getattr(model, "lm_head", None), "weight", None)
    if processor is None or weight is None or len(weight) < vocab_size:
        raise RdkError(f"{type(model).__name__} has no plain head of {vocab_size:,} rows for RDK")
    if not weight.is_floating_point() or weight.element_size() < 2:
        raise RdkError(f"RDK needs the draft head unquantised, not as {weight.dtype}")
    if processor.final_logit_softcapping or processor.logit_scale not in (None, 1):
        raise RdkError("RDK's heads do not apply this drafter's logit scale or soft cap")
    return weight.data[:vocab_size]  # SGLang pads the rows


def _make_head(flags: Flags, weight: Tensor) -> Head:
    if flags.speculative_rdk_head is not None:
        return load_head(flags.speculative_rdk_head, weight)
    assert flags.speculative_weaker_drafter_probs is not None
    hot = load_map(Path(get_spec().speculative_token_map), len(weight))
    return PriorHead(
        weight, hot, load_probs(Path(flags.speculative_weaker_drafter_probs), len(weight))
    )


def _log_probs(head: Head, hidden: Tensor) -> Tensor:
    # SGLang's checks take -inf for an overflow. This is as good as zero at any temperature.
    return head.probs(hidden).log().clamp(min=-1e30)
