"""Real weights: SmolLM2-135M with drafters that were trained for it, as they were saved."""

import pytest
import torch

import rdk
from rdk.decode.decoder import Decoder
from rdk.sampling import Sampling
from rdk.serving.auto import from_weights
from rdk.store.manifest import Models
from tests.support.decoding import head_for
from tests.support.layouts import pair_of
from tests.support.smol import SMOL, folder_of, source_of
from tests.support.vllm import ON_GPU, run_engine, speculating

QUESTIONS = [
    "What do mitochondria and chloroplasts do?",
    "Write a Python function that transposes a matrix.",
    "Who was Nebuchadnezzar?",
]
TOKENS = 32  # too few for `auto` to refit


@pytest.mark.parametrize("head", ["auto", pytest.param("bundle", marks=pytest.mark.matrix)])
@pytest.mark.parametrize("drafter", ["eagle", "eagle3-12288"])
@torch.no_grad()
def test_output_is_plain_decodings_and_accept_length_is_our_decoders(
    outside_data, tmp_path, drafter, head
):
    pair = pair_of(SMOL, draft := str(outside_data / "drafters" / drafter))
    if head == "auto":
        ours = from_weights("boosted", pair.drafter.output)
    else:
        tokens = 20_000 if ON_GPU else 1000
        bundle = rdk.build(folder_of(SMOL), tmp_path / "out", draft=draft, tokens=tokens)
        head, ours = bundle.path, head_for(bundle, "boosted")
    turns = [[{"role": "user", "content": question}] for question in QUESTIONS]
    chat = source_of(SMOL).tokenizer.apply_chat_template
    prompts = chat(turns, add_generation_prompt=True, return_dict=False)
    arguments = speculating(Models(folder_of(SMOL), draft, pair.kind)) | dict(dtype="float32")
    run = run_engine(prompts, [TOKENS] * len(prompts), rdk={"head": head}, **arguments)

    decoder, cycles = Decoder(pair, pair.drafter, rdk.TreeShape(3, 1, 4), Sampling()), 0
    for ids, answer in zip(prompts, run["tokens"], strict=True):
        logits = pair.target.model(torch.tensor([ids + answer[:-1]])).logits[0, len(ids) - 1 :]
        assert answer == logits.argmax(1).tolist()
        cycles += len(list(decoder.decode(ours, torch.tensor(ids), TOKENS))) - 1
    length = sum(len(answer) - 1 for answer in run["tokens"]) / cycles
    print(f"accept length {run.accept_length:.3f} in vLLM, {length:.3f} in ours")
    assert run.accept_length == pytest.approx(length, rel=0.02) and length > 1.3
