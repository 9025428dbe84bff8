"""Each layout gives its answers, and what is not read is reported."""

import json
import logging

import datasets
import pytest

import rdk
from rdk import Corpus, RdkError, RdkWarning
from rdk.corpus.sources import Reader
from tests.support.commands import error_of, run
from tests.support.counting import counted
from tests.support.reading import read, saved
from tests.support.smol import ANSWER, QUESTION, SMOL, STOP, excerpts_of, jsonl, source_of, texts_of

pytestmark = pytest.mark.filterwarnings("error::rdk.RdkWarning")

USER, SAID = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
COMPLETION = {"id": "c1", "model": "m", "choices": [{"index": 0, "message": SAID}]}
CALL = {"name": "timetable", "arguments": {"port": "Oban"}}


def chat(*turns, **more):
    return {"messages": [USER, *({"role": "assistant", **turn} for turn in turns)], **more}


def ids_of(text):
    return source_of(SMOL).tokenizer.encode(text)


ANSWERED = {
    "parts with a value": chat({"content": [{"type": "text", "value": ANSWER}]}),
    "a nested value": chat({"content": [{"type": "text", "text": {"value": ANSWER}}]}),
    "a refusal": chat({"content": None, "refusal": ANSWER}),
    "batch results": {"id": "b", "custom_id": "a", "response": {"body": COMPLETION}, "error": None},
    "a Responses request": {"model": "my-model", "input": [USER, SAID]},
    "a completion": COMPLETION,
    "SGLang's completion": {"choices": [{"message": SAID, "matched_stop": "Next question"}]},
    "a Responses result": {
        "custom_id": "a",
        "response": {"body": {"instructions": "Be brief.", "output": [SAID]}},
    },
    "harmony's authors": {"messages": [{"author": {"role": "assistant"}, "content": ANSWER}]},
    "a setting for reasoning": {"input": [USER], "output": ANSWER, "reasoning": "on"},
    "a text and its response": {"text": QUESTION, "response": ANSWER},
    "a solution and its result": {"problem": QUESTION, "answer": "9:10", "solution": ANSWER},
    "a text completion": {"object": "text_completion", "choices": [{"text": ANSWER}]},
    "an answer file": {"question_id": 1, "model_id": "m", "choices": [{"turns": [ANSWER]}]},
    "Anthropic's message": {
        "type": "message",
        **SAID,
        "content": [{"type": "text", "text": ANSWER}],
    },
    "Ollama's": {"model": "m", "message": SAID, "done": True},
    "chosen": {"conversations": [USER], "chosen": SAID, "rejected": SAID | {"content": "No idea."}},
    "a transcript": {"chosen": f"\n\nHuman: {QUESTION}\n\nAssistant: {ANSWER}", "rejected": "No."},
    "generated text": {"prompt": QUESTION, "generated_text": ANSWER},
    "generated text with its prompt": {"prompt": QUESTION, "generated_text": QUESTION + ANSWER},
    "messages and a response": {"messages": [USER], "response": ANSWER},
    "a copy of the answer": {"prompt": QUESTION, "messages": [USER, SAID], "response": ANSWER},
    "input and output": {"input": QUESTION, "output": ANSWER},
    "vLLM's outputs": {"request_id": "0", "prompt": QUESTION, "outputs": [{"text": ANSWER}]},
    "SGLang's outputs": {"text": ANSWER, "meta_info": {"finish_reason": {"type": "stop"}}},
}


@pytest.mark.parametrize("name", ANSWERED)
def test_the_answer_counts_with_its_stop_token(tmp_path, name):
    assert texts_of(jsonl(tmp_path, ANSWERED[name])) == [ANSWER + STOP]


def test_reasoning_and_calls_in_parts_roles_and_strings(tmp_path):
    nested = {"type": "thinking", "thinking": [{"type": "text", "text": "Look."}]}
    roles = [("assistant_reasoning_effort", "low"), ("user", QUESTION)]
    roles += [("assistant_analysis", "Look."), ("assistant_final", ANSWER)]
    for record in [
        chat({"content": [nested, {"type": "text", "text": ANSWER}]}),
        chat({"content": ANSWER, "reasoning": "Look.", "reasoning_content": "Look."}),
        {"conversations": [{"role": role, "content": text} for role, text in roles]},
        {"prompt": QUESTION, "reasoning": "Look.", "response": ANSWER},
    ]:
        assert texts_of(jsonl(tmp_path, record)) == [f"Look.\n{ANSWER}{STOP}"]
    for record in [
        chat({"content": [{"type": "tool_use", "name": "timetable", "input": {"port": "Oban"}}]}),
        chat({"content": "", "tool_calls": json.dumps([{"id": "t", "function": CALL}])}),
    ]:
        assert texts_of(jsonl(tmp_path, record)) == [json.dumps(CALL) + STOP]


def test_a_tool_that_the_server_ran_counts_its_call_and_not_its_result(tmp_path):
    ran = {"type": "mcp_call", **CALL, "output": "At ten past nine"}
    searched = {"type": "web_search_call", "action": {"query": "Oban ferry"}}
    calls = [CALL, {"name": "web_search", "arguments": searched["action"]}]
    expected = ["\n".join(map(json.dumps, calls)) + STOP, ANSWER + STOP]
    with pytest.warns(RdkWarning, match="output.output could hold text"):
        assert texts_of(jsonl(tmp_path, {"output": [ran, searched, SAID]})) == expected


def test_an_answer_of_weight_0_is_left_out_and_named(tmp_path, caplog):
    file = jsonl(tmp_path, chat({"content": "No idea.", "weight": 0}, USER, SAID | {"weight": 1}))
    with caplog.at_level(logging.INFO, "rdk.corpus"):
        assert texts_of(file) == [ANSWER + STOP]
    assert caplog.messages[0].endswith("leaving out answers of weight 0")
    assert "No idea." in texts_of(file, all_turns=True)[0]


def test_system_prompts_and_results_of_any_shape(tmp_path):
    system, parts = {"role": "system", "content": "Be brief."}, [{"text": "Be brief."}]
    for record in [
        chat(system=[{"type": "text", "text": "Be brief."}]),
        {"messages": [system, USER], "system_prompt": "Be brief."},
        {"systemInstruction": {"role": "user", "parts": parts}, "contents": [USER]},
        {"instructions": "Be brief.", "input": QUESTION},
    ]:
        assert read(jsonl(tmp_path, record)) == [[system, USER]]
    ((*_, result),) = read(jsonl(tmp_path, chat({"role": "tool", "content": [{"a": "b c"}]})))
    assert result["content"] == '[{"a": "b c"}]'


def test_a_message_on_each_line_is_a_conversation(tmp_path):
    file = jsonl(tmp_path, {"role": "system", "content": "Be brief."}, *[USER, SAID] * 70)
    assert texts_of(file) == [ANSWER + STOP] * 70
    assert len(read(file, by_line=True)) == 70


def test_an_answer_that_is_json_stays_text(tmp_path):
    answer = '{"choices": [{"text": "a"}], "role": "admin"}'
    assert texts_of(jsonl(tmp_path, {"prompt": "?", "response": answer})) == [answer + STOP]


def test_every_sample_counts_and_their_prompt_once(tmp_path):
    choices = [{"message": SAID | {"content": text}} for text in ("One.", "Two.")]
    file = jsonl(tmp_path, {"messages": [USER, SAID, USER], "choices": choices})
    assert texts_of(file) == [text + STOP for text in (ANSWER, "One.", "Two.")]
    assert "".join(texts_of(file, all_turns=True)).count(QUESTION) == 2
    assert len(read(file, by_line=True)) == 1


def test_requests_give_prompts(tmp_path):
    batch = {"custom_id": "a", "method": "POST", "url": "/v1", "body": chat(model="m")}
    for record in (batch, {"request_id": "req_0", "request": chat()}):
        file = jsonl(tmp_path, record, record)
        assert read(file, by_line=True) == [[USER]] * 2 and texts_of(file) == [QUESTION] * 2


def test_records_with_no_answer_are_reported(tmp_path):
    failed = {"custom_id": "b", "response": None, "error": {"message": "It timed out"}}
    refused = {"custom_id": "c", "response": {"status_code": 400, "body": {"error": {"code": 1}}}}
    with pytest.warns(RdkWarning, match="requests with no answer were left out: 2"):
        assert len(texts_of(jsonl(tmp_path, failed, ANSWERED["batch results"], refused))) == 1
    with pytest.warns(RdkWarning, match="records with no answer count their prompts: 1"):
        assert texts_of(jsonl(tmp_path, chat(SAID), chat())) == [ANSWER + STOP, QUESTION]


def test_token_ids_with_each_kind_of_mask(tmp_path):
    asked, said = ids_of(QUESTION), ids_of(ANSWER)
    ids, mask = asked + said, [0] * len(asked) + [1] * len(said)
    labels, padded = [-100] * len(asked) + said, [1] * len(ids) + [0, 0]
    for record in [
        {"input_ids": ids, "loss_mask": mask, "text": QUESTION + ANSWER},
        {"input_ids": [ids], "loss_mask": [mask], "attention_mask": [padded[:-2]]},
        {"input_ids": [*ids, 0, 0], "labels": [*labels, 0, 0], "attention_mask": padded},
        {"input_ids": ids, "labels": [*labels[1:], -100]},
        {"tokens": ids, "loss_mask": mask, "token_type_ids": [0] * len(ids)},
        {"input_ids": asked, "output_ids": said},
        {"prompt_token_ids": asked, "outputs": [{"text": ANSWER, "token_ids": said}]},
    ]:
        (excerpt,) = excerpts_of(file := jsonl(tmp_path, record))
        assert (list(excerpt.prompt), excerpt.tokens) == (asked, said)
        assert texts_of(file, all_turns=True) == [QUESTION + ANSWER]
        (document,) = Reader(Corpus([file]), by_line=True).streams()[0].documents
        assert source_of(SMOL).encoder.prompt(document) == asked

    prepared = datasets.Dataset.from_dict({"input_ids": [ids], "loss_mask": [mask]})
    prepared.with_format("torch").save_to_disk(folder := tmp_path / "prepared")
    assert counted(SMOL, folder, tmp_path).total() == len(said)
    assert counted(SMOL, Corpus([folder], column="input_ids"), tmp_path).total() == len(said)
    assert counted(SMOL, Corpus([folder], all_turns=True), tmp_path).total() == len(ids)


def test_the_target_reads_the_prompt_of_masked_ids_and_counts_the_rest(tiny, tmp_path):
    rows = [
        {"input_ids": list(range(n, n + 40)), "loss_mask": [0] * 25 + [1] * 15} for n in range(9)
    ]
    with pytest.warns(rdk.RdkWarning, match="only 23 distinct tokens"):
        bundle = rdk.build(tiny.target, tmp_path / "out", data=jsonl(tmp_path, *rows), device="cpu")
    assert bundle.about.data.tokens == 9 * 15


def test_ids_of_another_tokenizer_give_way_to_their_text(tmp_path):
    record = {"prompt": QUESTION, "outputs": [{"text": ANSWER, "token_ids": [900, 901]}]}
    with pytest.warns(RdkWarning, match="do not spell the logged text"):
        assert texts_of(jsonl(tmp_path, record)) == [ANSWER + STOP]


@pytest.mark.parametrize(
    ("record", "cause", "option"),
    [
        (chat({"content": [{"type": "verse", "text": ANSWER}]}), "'verse'", {"verse": "text"}),
        (chat({"content": [{"type": "text", "said": ANSWER}]}), "content.said", {"said": "text"}),
        (chat({"role": "agent", "content": ANSWER}), "role 'agent'", {"agent": "assistant"}),
        (chat({"utterance": ANSWER}), "messages.utterance", {"utterance": "content"}),
        ({"prompt": QUESTION, "retort": ANSWER}, "retort could hold", {"retort": "response"}),
        (chat(outcome={"text": ANSWER}), "outcome.text", {"outcome": "response"}),
    ],
)
def test_what_is_not_read_is_an_error_that_its_option_settles(tmp_path, record, cause, option):
    file, (name,) = jsonl(tmp_path, record), option
    with pytest.raises(RdkError, match=f"line 1: .*{cause}.*--rename .*--ignore"):
        texts_of(file)
    assert texts_of(file, rename=option) == [ANSWER + STOP]
    assert ANSWER not in "".join(texts_of(file, ignore=name))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"id": "b1", "model": "My Model", "ticket": "A-17"}, "no layout fits"),
        ({"title": "A b", "text": None}, "'text' is null"),
        (chat({"role": "", "content": "A b"}), "the role ''"),
        ({"id": "b1", "x": {"y": [{"z": ANSWER}]}}, "--column, among x.y.z"),
        ({"choices": [{"delta": {"content": "The"}}]}, "streamed chunks.*choices.delta.content"),
        ({"mode": "offline", "texts": [ANSWER]}, "no layout fits.*among texts"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "loss_mask is not as long as input_ids"),
        ({"input_ids": [1, 2], "labels": [7, 7]}, "labels are not the ids"),
        ({"input_ids": [1, 2], "gen_mask": [0, 1]}, "gen_mask could hold text"),
        ({"conversation": [{"human": "Hi", "bot": "Yes"}]}, "has human, bot"),
    ],
)
def test_refusals_name_the_cause(tmp_path, record, cause):
    with pytest.raises(RdkError, match=cause):
        texts_of(jsonl(tmp_path, record))


def test_a_renamed_field_never_replaces_another(tmp_path):
    file = jsonl(tmp_path, {"prompt": QUESTION, "response": "No idea.", "retort": ANSWER})
    with pytest.raises(RdkError, match="two fields the name response"):
        texts_of(file, rename={"retort": "response"})
    assert texts_of(file, rename={"retort": "response"}, ignore="response") == [ANSWER + STOP]


def test_text_beside_what_counts_gets_a_warning_and_labels_none(tmp_path):
    labels = {"id": "a 1", "url": "a/b", "source": "Some Crawl", "meta": {"score": 1, "set": "web"}}
    assert texts_of(jsonl(tmp_path, {"text": ANSWER, **labels})) == [ANSWER]
    for more, path in [({"title": "A b"}, "title"), ({"meta": {"note": "A b"}}, "meta.note")]:
        with pytest.warns(RdkWarning, match=f"{path} could hold text, and was not read"):
            assert texts_of(jsonl(tmp_path, {"text": ANSWER, **more})) == [ANSWER]


def test_the_layout_is_chosen_once(tmp_path):
    with pytest.raises(
        RdkError, match="line 2: this is not text in 'body', as the first record is"
    ):
        read(jsonl(tmp_path, {"body": "A b"}, {"title": "C d"}))
    with pytest.warns(RdkWarning, match="line 2: the layout changes from text to chat messages"):
        assert texts_of(jsonl(tmp_path, {"text": "A"}, chat(SAID))) == ["A", ANSWER + STOP]


def test_a_dotted_column(tmp_path):
    log = {"calls": [{"say": "A b"}, {"say": "C d"}], "chat": chat(SAID)}
    file = jsonl(tmp_path, {"log": log, "a.b": "E f"})
    assert read(file, column="log.calls.say") == ["A b", "C d"]
    assert read(file, column="log.calls.1.say") == read(file, column="Log.calls[-1].say") == ["C d"]
    assert read(file, column="log.chat") == read(file, column="log.chat.messages") == [[USER, SAID]]
    assert read(file, column="a.b") == ["E f"]
    with pytest.raises(RdkError, match=r"no 'log.say' among log.calls.say, log.chat.messages.c"):
        read(file, column="log.say")


@pytest.mark.parametrize("times", [1, 3000])
@pytest.mark.parametrize("indent", [None, 1])
def test_wrapped_records(tmp_path, times, indent):
    wrapped = {"version": "v2.0", "data": [{"text": "A b"}, {"text": "C d"}] * times, "more": False}
    assert (
        read(saved(tmp_path, "a.json", json.dumps(wrapped, indent=indent)))
        == ["A b", "C d"] * times
    )
    with pytest.raises(RdkError, match="more follows the array"):
        read(saved(tmp_path, "a.json", json.dumps(wrapped | {"test": ["E"]}, indent=indent)))


def test_a_bad_record_in_a_wrapper_is_named_or_skipped(tmp_path):
    file = jsonl(tmp_path, {"data": [{"text": "A b"}, {"text": None}, {"text": "C d"}]})
    with pytest.raises(RdkError, match=r"item 2: [^(]*\(--skip-bad skips such records\)$"):
        read(file)
    with pytest.warns(RdkWarning, match="item 2"):
        assert read(file, skip_bad=True) == ["A b", "C d"]


def test_a_cell_is_not_taken_for_the_header(tmp_path):
    for keys in ("1234", "abcd"):
        cells = ["High tide.", "Low tide.", "text", "Dusk."]
        rows = "".join(f"{key},{cell}\n" for key, cell in zip(keys, cells, strict=True))
        assert read(saved(tmp_path, "a.csv", f"id,body\n{rows}")) == cells
    assert read(saved(tmp_path, "a.csv", "id,body\n1,text\n2,A b\n")) == ["text", "A b"]


def test_one_line_tells_the_layout_and_what_counts(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "rdk.corpus"):
        counted(SMOL, file := jsonl(tmp_path, ANSWERED["chosen"]), tmp_path)
    assert caplog.messages == [f"{file}: preference pairs; using the answers; leaving out rejected"]


def test_the_options_on_the_command_line(tmp_path):
    file = jsonl(tmp_path, chat({"role": "agent", "content": ANSWER, "aside": "Not this one"}))
    words = ["count", SMOL, "--data", file, "--out", tmp_path / "out", "--rename"]
    assert "--ignore messages.aside" in error_of(*words, "agent=assistant")
    assert "takes OLD=NEW" in error_of(*words, "agent")
    shown = run(*words, "agent=assistant", "--ignore", "messages.aside").stdout
    assert f"{len(ids_of(ANSWER + STOP))} tokens" in shown
