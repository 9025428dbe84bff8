"""What counts is what the model would have written, whatever its chat template does."""

import json

import pytest

from rdk import RdkError, RdkWarning
from rdk.corpus.documents import Document
from tests.support.commands import error_of, run
from tests.support.smol import ANSWER, PLAIN, QUESTION, STOP, jsonl, smol_with, source_of, texts_of

pytestmark = pytest.mark.filterwarnings("error::rdk.RdkWarning")


def with_body(body, prompt="assistant:"):
    return PLAIN.replace("{{ m.content }}", body).replace("%}assistant:{%", f"%}}{prompt}{{%")


STRIPPED = "{{ m.content.rpartition('</think>')[2] }}"
FORCED = with_body("{{ m.content }}", "assistant:<think>")
# As Qwen3's: only the last answer keeps its reasoning, and a switch closes it in the prompt.
SWITCHED = with_body(
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}" + STRIPPED,
    "assistant:{% if enable_thinking is false %}<think></think>{% endif %}",
)
EACH_CALL = (
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.name + ' ' + ARGS }}{% endfor %}"
)
AS_STRING = EACH_CALL.replace("ARGS", "c.function.arguments")
AS_OBJECT = EACH_CALL.replace("ARGS", "c.function.arguments | tojson")

CALLS = [{"function": {"name": name, "arguments": '{"port": "Oban"}'}} for name in "fg"]
F, G = (f'<tool_call>{name} {{"port": "Oban"}}' for name in "fg")
PLAINLY, THOUGHT = {"content": ANSWER}, {"content": ANSWER, "reasoning_content": "Look."}
INLINE, CALLING = (
    {"content": f"<think>Look.</think>{ANSWER}"},
    {"content": "So.", "tool_calls": CALLS},
)

CASES = {
    "a forced think": (
        FORCED,
        [
            (PLAINLY, ANSWER),
            (THOUGHT, f"Look.\n</think>\n\n{ANSWER}"),
            (INLINE, f"Look.</think>{ANSWER}"),
        ],
    ),
    "stripped reasoning": (
        with_body(STRIPPED),
        [(INLINE, INLINE["content"]), (INLINE | {"reasoning": "Look."}, INLINE["content"])],
    ),
    "forced and stripped": (
        with_body(STRIPPED, "assistant:<think>"),
        [(INLINE, f"Look.</think>{ANSWER}"), ({"content": "A</think>B"}, "A</think>B")],
    ),
    "its own reasoning": (SWITCHED, [(THOUGHT, INLINE["content"]), (INLINE, INLINE["content"])]),
    "reasoning as thinking": (
        with_body("{% if m.thinking %}[{{ m.thinking }}]{% endif %}{{ m.content }}"),
        [(THOUGHT, f"[Look.]{ANSWER}")],
    ),
    "parts": (
        with_body("{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"),
        [(PLAINLY, ANSWER), (THOUGHT, f"Look.\n{ANSWER}")],
    ),
    "arguments as a string": (with_body("{{ m.content }}" + AS_STRING), [(CALLING, f"So.{F}{G}")]),
    "arguments as an object": (with_body("{{ m.content }}" + AS_OBJECT), [(CALLING, f"So.{F}{G}")]),
    "calls only with no content": (
        with_body(
            "{% if m.content is none %}" + AS_STRING + "{% else %}{{ m.content }}{% endif %}"
        ),
        [(CALLING, f"So.{F}{G}")],
    ),
    "one call a turn": (
        with_body(
            "{{ m.content }}" + AS_OBJECT.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
        ),
        [(CALLING, f"So.{F}{STOP}{G}")],
    ),
    "no stop token": (PLAIN.replace(STOP, "\n"), [(PLAINLY, ANSWER)]),
    "more after the stop token": (
        PLAIN + "{{ '' if add_generation_prompt else '<|endoftext|>' }}",
        [(PLAINLY, ANSWER)],
    ),
    "earlier turns change": (
        with_body("{{ '!' * (loop.last and m.role == 'user') }}{{ m.content }}"),
        [(PLAINLY, ANSWER)],
    ),
}


def chat(*answers, **more):
    user = {"role": "user", "content": QUESTION}
    return {"messages": [t for a in answers for t in (user, {"role": "assistant", **a})], **more}


@pytest.mark.parametrize("name", CASES)
def test_reasoning_text_calls_and_stop_token_each_count_once(tmp_path, name):
    template, answers = CASES[name]
    model = smol_with(tmp_path, template)
    for answer, written in answers:
        assert texts_of(jsonl(tmp_path, chat(answer, answer)), model) == [written + STOP] * 2


def test_all_turns_keeps_the_reasoning_that_a_template_drops(tmp_path):
    file, model = jsonl(tmp_path, chat(THOUGHT, INLINE, THOUGHT)), smol_with(tmp_path, SWITCHED)
    whole = "".join(texts_of(file, model, all_turns=True))
    assert [whole.count(text) for text in (QUESTION, "Look.", ANSWER)] == [3, 3, 3]


def test_an_answer_that_is_not_rendered_is_counted_with_a_warning(tmp_path):
    model = smol_with(tmp_path, with_body("{{ m.content if m.role == 'user' }}"))
    with pytest.warns(RdkWarning, match="leaves out or alters some answers"):
        assert texts_of(jsonl(tmp_path, chat(PLAINLY)), model) == [ANSWER + STOP]


def test_a_system_prompt_joins_the_question_where_a_template_refuses_it(tmp_path):
    model = smol_with(tmp_path, with_body("{{ 1 / (m.role != 'system') and m.content }}"))
    whole = texts_of(jsonl(tmp_path, chat(PLAINLY, system="Be brief.")), model, all_turns=True)
    assert whole == [f"user:Be brief.\n\n{QUESTION}{STOP}assistant:{ANSWER}{STOP}"]


def test_a_template_that_fails_names_the_record(tmp_path):
    model = smol_with(tmp_path, "{{ raise_exception('roles must alternate') }}")
    with pytest.raises(RdkError, match="line 1: the chat template refuses it: roles must"):
        texts_of(jsonl(tmp_path, chat(PLAINLY)), model)


def test_template_options_from_the_user_or_the_request(tmp_path):
    model, off = smol_with(tmp_path, SWITCHED), {"enable_thinking": False}
    assert texts_of(jsonl(tmp_path, chat(PLAINLY, chat_template_kwargs=off)), model) == [
        ANSWER + STOP
    ]
    file = jsonl(tmp_path, chat(PLAINLY))
    assert texts_of(file, model) == [f"<think></think>{ANSWER}{STOP}"]
    words = ["count", model, "--data", file, "--out", tmp_path / "out", "--chat-template-kwargs"]
    tokens = len(source_of(model).tokenizer.encode(ANSWER + STOP))
    assert f" {tokens} tokens" in run(*words, json.dumps(off)).stdout
    assert "has no option enable_thought" in run(*words, '{"enable_thought": 1}').stderr
    assert "takes a JSON object" in error_of(*words, "enable_thinking=false")


@pytest.mark.parametrize(
    ("template", "thinks", "answers"),
    [
        (FORCED, "assistant:<think>", "assistant:<think>\n</think>\n\n"),
        (SWITCHED, "assistant:", "assistant:<think></think>"),
        (PLAIN, "assistant:", "assistant:"),
    ],
    ids=["forced", "switched", "no reasoning"],
)
def test_every_second_calibration_prompt_skips_the_reasoning(tmp_path, template, thinks, answers):
    source = source_of(smol_with(tmp_path, template))
    prompts = source.encoder.prompts([Document(QUESTION, "", "")] * 4)
    assert [source.tokenizer.decode(ids).partition(STOP)[2] for ids in prompts] == [
        thinks,
        answers,
    ] * 2
