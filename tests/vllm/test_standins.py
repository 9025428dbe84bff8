"""The stand-ins take one path, whatever the CPU."""

import pytest

from tests.support.decoding import PROMPTS
from tests.support.vllm import ON_GPU, run_engine, speculating


@pytest.mark.skipif(ON_GPU, reason="for the CPU")
def test_a_cpu_with_amx_needs_no_compiled_operator(bundles):
    arguments = speculating(bundles("eagle").about.models) | dict(dtype="bfloat16")
    run = run_engine(PROMPTS[:1], [6], task="on_amx", rdk={}, **arguments)
    assert len(run["tokens"][0]) == 6 and run["cycles"][0]
