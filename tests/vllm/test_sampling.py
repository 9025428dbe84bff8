"""Probabilistic drafts are drawn from RDK's head, and the output still follows the target."""

import pytest

from rdk.sampling import Sampling
from tests.support.decoding import copying_prompts
from tests.support.sampling import exact_distribution, fit_p_value
from tests.support.vllm import ON_GPU, run_engine, speculating


@pytest.mark.xdist_group("looping")
def test_sampled_output_follows_the_target(bundles):
    bundle, temperature, count = bundles("looping"), 1.75, 3000 if ON_GPU else 96
    prompt = copying_prompts(bundle)[0][0]
    run = run_engine(
        [prompt] * count,
        [3] * count,
        rdk={"head": bundle.path},
        sampling=dict(temperature=temperature, ignore_eos=True),
        max_num_seqs=32,
        **speculating(bundle.about.models, 2, draft_sample_method="probabilistic"),
    )
    answers = [tuple(tokens) for tokens in run["tokens"]]
    fits, misfits = (
        fit_p_value(answers, exact_distribution(bundle, prompt, 3, Sampling(own)))
        for own in (temperature, 1.7 if ON_GPU else 1.6)  # what so many answers can tell apart
    )
    print(f"p {fits:.3f}; at another temperature, {misfits:.1e}")
    assert fits > 0.001 > misfits
    assert run.accept_length > 1.3 and run["status"][0]["accepted_outside_vocabulary"] > count / 4
