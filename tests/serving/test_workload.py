import json
from functools import partial

import pytest

import rdk
from rdk.corpus.encoder import Encoder
from rdk.serving.benchmark import Bench
from rdk.serving.engine import launcher_of
from rdk.serving.workload import make_requests
from tests.support.smol import SMOL, jsonl, smol_with, source_of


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


def test_bare_text_is_asked_for_as_many_tokens_as_its_answer_has(requests, tiny):
    bare = partial(requests, num_prompts=10, apply_chat_template=False)
    chosen = bare()
    assert len(chosen) == 10 and chosen == bare() != bare(seed=1)
    for request in chosen:
        answer = tiny.texts[30 + tiny.texts.index(tiny.tokenizer.decode(request.ids))]
        assert request.new_tokens == len(tiny.tokenizer.encode(answer))
    (chat,) = requests(num_prompts=1, prompt_suffix="!", sharegpt_output_len=5)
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


def asked(file, model=SMOL, **options):
    """Each request's text, the shortest first."""
    encoder = source_of(model).encoder
    requests = make_requests(rdk.Workload(dataset_path=str(file), **options), encoder)[0]
    return sorted((encoder.tokenizer.decode(request.ids) for request in requests), key=len)


def chat(*texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def rendered(turns, model=SMOL, **options):
    render = source_of(model).tokenizer.apply_chat_template
    return render(turns, add_generation_prompt=True, tokenize=False, **options)


TALK = chat("Be brief.", "Which pier?", "The north one.", "When?", "At nine.", "Thanks!")
FEW = pytest.mark.filterwarnings("ignore:only .* prompts can be had")


@FEW
def test_every_turn_is_asked_as_the_server_got_it(tmp_path):
    first, second, third = (rendered(TALK[:end]) for end in (2, 4, 6))
    transcript = jsonl(tmp_path, {"messages": TALK})
    assert asked(transcript) == [first, second]
    assert asked(transcript, apply_chat_template=False) == ["Which pier?"]
    assert asked(jsonl(tmp_path, {"model": "any", "messages": TALK})) == [first, second, third]
    assert asked(jsonl(tmp_path, {"turns": ["One?", "Two?"]})) == [
        rendered([{"role": "user", "content": "One?"}])
    ]


@FEW
def test_a_log_is_not_replayed_again_for_each_requests_history(tmp_path):
    log = [
        {"request": {"messages": TALK[:end]}, "response": {"choices": [{"message": TALK[end]}]}}
        for end in (2, 4)
    ]
    workload = rdk.Workload(dataset_path=str(jsonl(tmp_path, *log, {"prompt": "Another"})))
    requests = make_requests(workload, source_of(SMOL).encoder)[0]
    assert sorted(request.conversation for request in requests) == [0, 0, 2]


@FEW
def test_ids_are_replayed_up_to_each_answer(tmp_path):
    file = jsonl(tmp_path, {"input_ids": [*range(50, 60)], "loss_mask": [0, 0, 1, 1, 1] * 2})
    requests = make_requests(rdk.Workload(dataset_path=str(file)), source_of(SMOL).encoder)[0]
    assert sorted((r.ids, r.new_tokens) for r in requests) == [([50, 51], 3), ([*range(50, 57)], 3)]


FERRY = {"name": "ferry", "description": "Its times.", "parameters": {"type": "object"}}
WITH_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@FEW
@pytest.mark.parametrize(
    "offer",
    [
        {"tools": [{"type": "function", "function": FERRY}]},
        {"tools": json.dumps([FERRY])},
        {"functions": [FERRY]},
        {"tools": [{"type": "function", **FERRY}, {"type": "web_search"}]},
        {"tools": [{"functionDeclarations": [FERRY]}]},
        {"tools": [dict(name="ferry", description="Its times.", input_schema={"type": "object"})]},
    ],
)
def test_a_request_has_its_tools_and_their_results(tmp_path, tmp_path_factory, offer):
    if not (model := tmp_path_factory.getbasetemp() / "tools/model").exists():
        smol_with(model.parent, WITH_TOOLS)
    call = {"id": "call_1", "type": "function", "function": {"name": "ferry", "arguments": {}}}
    turns = [
        *TALK[:2],
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "09:10", "tool_call_id": "call_1"},
    ]
    tools = [{"type": "function", "function": FERRY}]
    assert asked(jsonl(tmp_path, {"body": {"messages": turns, **offer}}), model) == [
        rendered(turns[:end], model, tools=tools) for end in (2, 4)
    ]


def test_an_agents_conversations_give_a_request_for_each_answer(outside_data):
    workload = rdk.Workload(dataset_path=str(outside_data / "tau_airline.jsonl"), num_prompts=571)
    requests = make_requests(workload, (encoder := source_of(SMOL).encoder))[0]
    assert len(requests) == 571 and len({request.conversation for request in requests}) == 40
    assert all("# Airline Agent Policy" in encoder.tokenizer.decode(r.ids[:16]) for r in requests)


@pytest.mark.parametrize(
    ("options", "runs_on"),
    [
        ({}, False),
        ({"disable_ignore_eos": False}, True),
        ({"dataset_name": "random"}, True),
        ({"dataset_name": "random", "disable_ignore_eos": True}, False),
    ],
)
def test_answers_stop_where_the_model_stops(tiny, options, runs_on):
    workload = rdk.Workload(dataset_path=str(tiny.data), num_prompts=2, **options)
    bench = Bench(launcher_of(), [str(tiny.target)], workload)
    assert [sampling["ignore_eos"] for _, sampling in bench.timed] == [runs_on] * 2


@FEW
@pytest.mark.parametrize(
    ("engine", "flags", "context"),
    [
        ("sglang", [], "8,192"),
        ("sglang", ["--context-length", "4096"], "4,096"),
        ("vllm", ["--max-model-len=4k"], "4,000"),
        ("vllm", ["--max-model-len", "auto"], "8,192"),
    ],
)
def test_a_history_that_the_engine_would_refuse_is_left_out(tmp_path, engine, flags, context):
    file = jsonl(tmp_path, {"messages": chat("Hi", "Count.", "1" * 9, "2" * 8200, "No.")})
    with pytest.warns(rdk.RdkWarning, match=f"context of {context} were left out: 1"):
        bench = Bench(launcher_of(engine), [SMOL, *flags], rdk.Workload(dataset_path=str(file)))
    assert [request.new_tokens for request in bench.requests] == [9]
