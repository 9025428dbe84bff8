"""Real weights: SmolLM2-135M with drafters that were trained for it, as they were saved."""

import pytest

from tests.support.decoding import decoded, plain_greedy
from tests.support.smol import SMOL, source_of
from tests.support.vllm import run_engine, speculating

QUESTIONS = [
    "What do mitochondria and chloroplasts do?",
    "Write a Python function that transposes a matrix.",
    "Who was Nebuchadnezzar?",
]


@pytest.mark.parametrize("drafter", ["eagle", "eagle3-12288"])
def test_output_is_plain_decodings_and_accept_length_is_our_decoders(trained, drafter):
    bundle, chat = trained(drafter), source_of(SMOL).tokenizer.apply_chat_template
    turns = [[{"role": "user", "content": question}] for question in QUESTIONS]
    asked = chat(turns, add_generation_prompt=True, return_dict=False), [32] * 3
    models = speculating(bundle.about.models)
    run = run_engine(*asked, rdk={"head": bundle.path}, **models, dtype="float32")
    assert run["tokens"] == plain_greedy(bundle, *asked)
    answers, cycles = decoded(bundle, "boosted", "3/1/4", *asked)
    ours = sum(len(answer) - 1 for answer in answers) / sum(cycles)
    print(f"accept length {run.accept_length:.3f} in vLLM, {ours:.3f} in ours")
    assert run.accept_length == pytest.approx(ours, rel=0.02) and ours > 1.3
