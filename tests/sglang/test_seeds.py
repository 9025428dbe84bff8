"""A seeded answer is the same, whatever was drafted."""

from importlib.metadata import version

import pytest
import torch

from tests.support.decoding import copying_prompts
from tests.support.engine import run_engine, speculating

pytestmark = [pytest.mark.sglang, pytest.mark.xdist_group("looping")]

if torch.cuda.is_available():
    SEEDED = dict(device="cuda", enable_deterministic_inference=True)
else:
    SEEDED = dict(sampled_on_cpu=True, speculative_use_rejection_sampling=True)


@pytest.mark.skipif(
    version("sglang") == "0.5.23" and not torch.cuda.is_available(),
    reason="it samples drafts on a GPU alone",
)
def test_neither_the_head_nor_the_width_of_a_cycle_changes_it(bundles):
    bundle = bundles("looping")
    first, second = (
        run_engine(
            copying_prompts(bundle)[0][:1] * 4,
            new_tokens=16,
            sampling=dict(temperature=1.7, ignore_eos=True),
            seeds=range(4),
            speculative_rdk_head=head,
            **speculating(bundle, tree) | SEEDED,
        )
        for head, tree in (("auto", "2/1/3"), (bundle.path, "3/1/4"))
    )
    assert first["tokens"] == second["tokens"] and first["cycles"] != second["cycles"]
    assert len(set(map(tuple, first["tokens"]))) == 4
