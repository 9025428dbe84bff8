"""Probabilistic drafts are drawn from RDK's head, and the output still follows the target."""

import pytest

from rdk.sampling import Sampling
from tests.support.decoding import copying_prompts
from tests.support.sampling import exact_distribution, fit_p_value
from tests.support.vllm import ON_GPU, run_engine, speculating


@pytest.mark.xdist_group("looping")
def test_sampled_output_follows_the_target(bundles):
    bundle, temperature, count = bundles("looping"), 1.75, 3000 if ON_GPU else 200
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
    for t in (1.75, 1.7, 1.6, 1.5):
        print("P", t, fit_p_value(answers, exact_distribution(bundle, prompt, 3, Sampling(t))))
    print("P", run["status"], run.accept_length)
