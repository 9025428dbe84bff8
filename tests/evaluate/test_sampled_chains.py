"""The accept length of a chain that is drawn, and verified by rejection sampling."""

import json
import shlex

import numpy as np
import pytest
import torch

import rdk
from rdk.decode.verify import reject
from rdk.evaluate.lengths import sampled_cycles

STEPS, TOKENS, ANSWERS, STOP = 3, 24, 600, 5


def test_the_estimate_has_the_mean_of_real_decoding_and_less_noise():
    """A target that is a Markov chain and may stop, and a head that lacks two of its tokens."""
    generator = torch.Generator().manual_seed(0)
    p, noise = torch.rand(6, 6, generator=generator) ** 2, torch.rand(6, 6, generator=generator)
    p[:, STOP] = 0.05
    q = torch.stack([(p + depth * noise) * torch.tensor([1, 1, 1, 1, 0, 0]) for depth in range(3)])
    p, q = p / p.sum(-1, keepdim=True), q / q.sum(-1, keepdim=True)
    decoded, estimated = [], []
    for _ in range(ANSWERS):
        answer, cycles = [0], 0
        while len(answer) < TOKENS and STOP not in answer:
            chain = answer[-1:]
            for depth in range(STEPS):
                chain.append(int(q[depth, chain[-1]].multinomial(1, generator=generator)))
            answer += reject(chain[1:], q[range(STEPS), chain[:-1]], p[chain], generator)
            cycles += 1
        answer = answer[:TOKENS]
        before, shared = [0, *answer[:-1]], torch.minimum(p, q)
        accepted, overlap = (shared / p)[:, before, answer], shared.sum(-1)[:, before]
        decoded.append((len(answer) - 1, cycles))
        estimated.append(sampled_cycles(accepted, overlap, STEPS))
    (tokens, cycles), estimated = np.array(decoded).T, np.array(estimated)
    assert estimated.sum() == pytest.approx(cycles.sum(), rel=0.02)
    rate = cycles.sum() / tokens.sum()
    assert np.std(estimated - rate * tokens) < 0.9 * np.std(cycles - rate * tokens)


@pytest.mark.parametrize(("tree", "is_drawn"), [("3/1/4", True), ("3/2/6", False)])
def test_the_lines_sample_as_the_estimate_does(bundles, tree, is_drawn):
    options = dict(heads=["sketch"], limit=1, max_new_tokens=4, sampling=rdk.Sampling(1), tree=tree)
    commands = rdk.compare(bundles("sharp"), **options).recommendation.commands
    sglang, vllm = (shlex.split(commands[engine][-1]) for engine in ("SGLang", "vLLM"))
    drafter = json.loads(vllm[vllm.index("--speculative-config") + 1])
    assert ("--speculative-use-rejection-sampling" in sglang) == is_drawn
    assert (drafter.get("draft_sample_method") == "probabilistic") == is_drawn and drafter["model"]


def test_sglang_is_given_no_flag_that_it_would_refuse(bundles):
    options = dict(heads=["sketch"], limit=1, max_new_tokens=4, sampling=rdk.Sampling(1))
    found = rdk.compare(bundles("small"), tree="3/1/4", **options)
    assert "rejection" not in found.recommendation.commands["SGLang"][-1]
    assert any(note.startswith("SGLang takes this drafter's top tokens") for note in found.warnings)
