"""What counts of a record."""

import json
import shutil

import pytest

import rdk
from tests.support.counting import by_loop, counted

ARGUMENTS = {"city": "Oslo"}
CALL = json.dumps({"name": "weather", "arguments": ARGUMENTS})


@pytest.fixture
def count(tiny, tmp_path):
    def run(*records, model=tiny.target, **options):
        (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
        return counted(model, rdk.Corpus([tmp_path / "data.jsonl"], **options), tmp_path)

    return run


def turns(*pairs, role="role", content="content"):
    return [{role: who, content: what} for who, what in pairs]


def test_only_the_assistant_counts_in_every_spelling(count, tiny):
    parts = [{"type": "text", "text": "Hel"}, {"type": "image_url"}, {"type": "text", "text": "lo"}]
    expected = by_loop(tiny.tokenizer, [" Hello</s>"])
    for record in [
        {"messages": turns(("system", "Be kind"), ("user", "Hi"), ("assistant", "Hello"))},
        {"messages": turns(("user", parts), ("assistant", parts))},
        {"conversations": turns(("human", "Hi"), ("gpt", "Hello"), role="from", content="value")},
        {"instruction": "Greet", "input": "me", "output": "Hello"},
        {"prompt": "Hi", "completion": "Hello"},
        turns(("user", "Hi"), ("assistant", "Hello")),
    ]:
        assert count(record, record) == expected + expected


def test_all_turns_counts_the_rendered_conversation(count, tiny):
    record = {"messages": turns(("user", "Hi"), ("assistant", "Hello"))}
    assert count(record, all_turns=True) == by_loop(
        tiny.tokenizer, ["<s>user: Hi</s>\nassistant: Hello</s>\n"]
    )


def test_questions_with_no_answer_count_as_text(count, tiny):
    assert count({"turns": ["Why?", "How?"]}) == by_loop(tiny.tokenizer, ["Why?", "How?"])


def test_token_ids_count_as_they_are(count):
    assert count({"input_ids": [5, 5, 9]}, [9, 7], {"token_ids": [7]}) == {5: 2, 9: 2, 7: 2}
    with pytest.raises(rdk.RdkError, match="line 2: id 4096 is outside"):
        count([1], [4096])


def test_reasoning_and_tool_calls_count_where_the_template_drops_them(count, tiny):
    call = {"type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
    openai = [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "dry"},
        {"role": "assistant", "content": "No.", "reasoning_content": "It is dry."},
    ]
    sharegpt = turns(
        ("human", "Rain?"),
        ("function_call", CALL),
        ("observation", "dry"),
        ("gpt", "It is dry.\nNo."),
        role="from",
        content="value",
    )
    expected = by_loop(tiny.tokenizer, [f" {CALL}</s>", " It is dry.\nNo.</s>"])
    assert count({"messages": openai}) == count({"conversations": sharegpt}) == expected


def test_a_template_that_renders_reasoning_gets_it_once(count, tiny, tmp_path):
    model = shutil.copytree(tiny.target, tmp_path / "model")
    template = (model / "chat_template.jinja").read_text()
    thinking = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    (model / "chat_template.jinja").write_text(
        template.replace("{{ m.content", thinking + "{{ m.content")
    )
    record = {
        "messages": [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "Yes", "reasoning": "Hm"},
        ]
    }
    assert count(record, model=model) == by_loop(tiny.tokenizer, [" <think>Hm</think>Yes</s>"])
