"""A seeded answer that does not depend on the drafts, and so not on what RDK has learnt.

The target's token at each position is drawn first, from the seed and the position. The verifier
is then shown a target that is sure of it. SGLang has seeds in its deterministic mode alone, where
every request has one, and repeats no answer of a block drafter.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from sglang.srt import batch_invariant_ops
from sglang.srt.layers import sampler
from sglang.srt.speculative import eagle_utils, eagle_worker_common
from torch import Tensor

from rdk.serving.hooks import around, hooked

_VERIFIERS = ("tree_speculative_sampling_target_only", "chain_speculative_sampling_triton")


def keep() -> None:
    around(eagle_worker_common, "eagle_sample", _sample)


@contextmanager
def plain_torch() -> Iterator[None]:
    """That mode replaces torch's means and matmuls with ones that lack the float64 of a fit.
    In 0.5.23, SGLang's own context manager does not put them back."""
    was_on = batch_invariant_ops.is_batch_invariant_mode_enabled()
    batch_invariant_ops.disable_batch_invariant_mode()
    yield
    if was_on:
        batch_invariant_ops.enable_batch_invariant_mode()


def _sample(original: Callable[..., Any], drafts: Any, batch: Any, *a: Any, **k: Any) -> Any:
    info = batch.sampling_info  # 1.0.1 added the plural, and the second owner
    seeds = getattr(info, "sampling_seeds", getattr(info, "sampling_seed", None))
    if seeds is None:
        return original(drafts, batch, *a, **k)
    with ExitStack() as hooks:
        for owner in (eagle_utils, getattr(eagle_utils, "multi_cta_verify_sampling", None)):
            for name in filter(partial(hasattr, owner), _VERIFIERS):
                hooks.enter_context(hooked(owner, name, partial(_verify, seeds, drafts.positions)))
        return original(drafts, batch, *a, **k)


def _verify(seeds: Tensor, positions: Tensor, original: Callable[..., Any], **k: Any) -> Any:
    probs: Tensor = k["target_probs"]  # [requests, nodes, tokens]
    by_node = positions.view(probs.shape[:2])
    for node, own in enumerate(probs.unbind(1)):  # the draw takes float64 for every token
        drawn = sampler.multinomial_with_seed(own.log(), seeds, by_node[:, node].contiguous())
        own.zero_().scatter_(1, drawn, 1.0)
    k["uniform_samples"].fill_(0.5)  # a coin of 0 would pass a token that has no probability
    return original(**k)
