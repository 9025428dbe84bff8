import json

import pytest

import rdk
from rdk.corpus.encoder import Encoder
from rdk.serving.workload import make_requests


@pytest.fixture
def requests(tiny, tmp_path):
    turns = [
        [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
        for q, a in zip(tiny.texts[:30], tiny.texts[30:], strict=False)
    ]
    (tmp_path / "sharegpt.json").write_text(json.dumps([{"conversations": pair} for pair in turns]))
    encoder = Encoder(tiny.tokenizer, 4096)
    return lambda **options: make_requests(
        rdk.Workload(dataset_path=str(tmp_path / "sharegpt.json"), **options), encoder
    )[0]


def test_sharegpt_asks_the_first_turn_for_as_many_tokens_as_the_second_has(requests, tiny):
    chosen = requests(num_prompts=10)
    assert len(chosen) == 10 and chosen == requests(num_prompts=10) != requests(
        num_prompts=10, seed=1
    )
    for request in chosen:
        answer = tiny.texts[30 + tiny.texts.index(tiny.tokenizer.decode(request.ids))]
        assert request.new_tokens == len(tiny.tokenizer.encode(answer))
    (chat,) = requests(
        num_prompts=1, apply_chat_template=True, prompt_suffix="!", sharegpt_output_len=5
    )
    assert tiny.tokenizer.decode(chat.ids).endswith("!</s>\nassistant:") and chat.new_tokens == 5
    with pytest.warns(rdk.RdkWarning, match="prompts can be had"):
        assert all(len(r.ids) + r.new_tokens <= 60 for r in requests(sharegpt_context_len=60))


def test_random_lengths(requests):
    chosen = requests(
        dataset_name="random",
        num_prompts=200,
        random_input_len=100,
        random_output_len=10,
        random_range_ratio=0.9,
    )
    assert {len(r.ids) for r in chosen} == set(range(90, 101)) and {
        r.new_tokens for r in chosen
    } == {9, 10}
