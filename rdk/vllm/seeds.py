"""A seeded answer that does not depend on the drafts, and so not on what RDK has learnt.

The target's token at each position is drawn first, as vLLM draws it without a drafter: from the
seed and the position. The verifier is then shown a target that is sure of it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from rdk.serving.hooks import around, hooked

_SURE = 256.0  # a lead in logits that leaves every other token no probability in float32


def keep(runner: Any) -> None:
    def sample(original: Callable[..., Any], hidden: Tensor, batch: Any, *a: Any, **k: Any) -> Any:
        is_seeded = runner.sampler.sampling_states.seeds_set
        if not is_seeded[batch.idx_mapping_np].any():
            return original(hidden, batch, *a, **k)
        on_device = torch.tensor(is_seeded).to(hidden.device, non_blocking=True)
        with hooked(rejection_sampler, "rejection_sample", partial(_verify, on_device)):
            return original(hidden, batch, *a, **k)

    around(runner, "sample", sample)


def _verify(
    is_seeded: Tensor, original: Callable[..., Any], logits: Tensor, *a: Any, **k: Any
) -> Any:
    _, _, _, positions, _, slots, _, temperature, seeds, *_ = a
    if "watermarking" in k:  # a watermark lies in the verifier's own draws
        is_seeded = is_seeded & ~k["watermarking"]
    given = dict(apply_temperature=False, is_drafting=False, use_fp64=k["use_fp64"])
    drawn = gumbel.gumbel_sample(logits, slots, temperature, seeds, positions, **given)[:, None]
    before = logits.gather(1, drawn)
    logits.scatter_(1, drawn, before + is_seeded[slots, None].to(logits.dtype) * _SURE)
    verdict = original(logits, *a, **k)
    logits.scatter_(1, drawn, before)  # the answer's logprobs are read from these
    return verdict
