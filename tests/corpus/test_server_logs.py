"""The lines are in the formats of SGLang's and vLLM's request loggers."""

import json

import pytest

from rdk import Corpus, RdkError
from rdk.corpus.sources import Reader
from tests.support.reading import saved
from tests.support.smol import QUESTION, SMOL, STOP, excerpts_of, jsonl, source_of, texts_of

pytestmark = pytest.mark.filterwarnings("error::rdk.RdkWarning")

AT = "[2026-01-01 10:00:00] "
ASKED = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
ANSWER = "It's at \"nine\",\nout={'text': 1}."


@pytest.fixture
def ids():
    return source_of(SMOL).tokenizer.encode(ANSWER + STOP)


def events(out):
    received = {"timestamp": "t", "event": "request.received", "rid": "a", "obj": {"text": ASKED}}
    return [received, received | {"event": "request.finished", "out": out}]


def test_each_request_counts_once_after_the_prompt_that_the_model_read(tmp_path, ids):
    out = {"text": ANSWER, "output_ids": ids, "meta_info": {"id": "a"}}
    obj = f"obj=GenerateReqInput(rid='a', text={ASKED!r}, input_ids=None, stream=False)"
    vllm = "(APIServer pid=1) INFO 01-01 10:00:00 [logger.py:9] "
    logs = {
        "a.jsonl": [json.dumps(event) for event in events(out)],
        "host_0.log": [AT + json.dumps(event) for event in events(out)],
        "a.txt": [f"{AT}Receive: {obj}", f"{AT}Decode batch", f"{AT}Finish: {obj}, out={out!r}"],
        "vllm.log": [
            f"{vllm}Request c-1 details: prompt: {ASKED!r}, prompt_token_ids: [1], shape: None.",
            f"{vllm}Received request c-1: params: SamplingParams(n=1), lora_request: None.",
            f"{vllm}Generated response c-1 (streaming delta): output: 'It', finish_reason: None",
            f"{vllm}Generated response c-1 (streaming complete): output: {ANSWER!r}, ",
        ],
        "older.log": [
            f"{vllm}Received request c-1: prompt: {ASKED!r}, params: SamplingParams(n=1).",
            f"{vllm}Generated response c-1: output: {ANSWER!r}, output_token_ids: {ids}, ",
        ],
    }
    encoder = source_of(SMOL).encoder
    for name, lines in logs.items():
        (excerpt,) = excerpts_of(file := saved(tmp_path, name, "\n".join(lines)))
        assert (excerpt.prompt, excerpt.tokens) == (ASKED, ids), name
        assert texts_of(file, all_turns=True) == [ASKED, ANSWER + STOP]
        (document,) = Reader(Corpus([file]), by_line=True).streams()[0].documents
        assert encoder.prompt(document) == encoder.encode([ASKED])[0]


def test_an_answer_that_sglang_cut_short_or_left_out_is_refused(tmp_path, ids):
    cut = "a" * 1024 + "..." + "b" * 1024
    assert texts_of(jsonl(tmp_path, *events({"text": cut, "output_ids": ids}))) == [ANSWER + STOP]
    line = f"{AT}Finish: obj=Req(rid='a'), out={{'text': 'a' ... 'b', 'output_ids': [1] ... [2]}}"
    for out in ({"meta_info": {}}, {"text": cut, "output_ids": [1, "...", 2]}, None):
        file = jsonl(tmp_path, *events(out)) if out else saved(tmp_path, "a.log", line)
        with pytest.raises(RdkError, match="--log-requests-level 3"):
            texts_of(file)
