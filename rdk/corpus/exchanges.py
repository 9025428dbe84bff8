"""Finding a record's prompt and its answers, inside whatever a log or an API wraps them in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rdk.corpus.documents import Message
from rdk.corpus.fields import Fields, Visit, is_ids
from rdk.corpus.messages import REASONING, is_message, read_message, read_messages
from rdk.corpus.tools import read_tools

CHATS = ("messages", "conversations", "conversation", "turns")
QUESTIONS = ("prompt", "instruction", "question", "query", "problem")
ANSWERS = ("completion", "response", "output", "generated_text", "generation", "solution", "answer")
REPLIES = ("completion", "response", "generated_text")  # which no text has as its label
REQUESTS = ("request", "request_body", "body", "params", "payload", "obj", "input", "model_input")
RESPONSES = ("response", "response_body", "result", "out", "output", "model_output", "message")
PROMPT_IDS = ("prompt_token_ids", "prompt_ids", "input_ids")
ANSWER_IDS = ("output_ids", "output_token_ids", "completion_ids", "response_ids", "generated_ids")
_PREFERRED = ("chosen", "preferred_output")
_SAMPLES = ("choices", "candidates", "outputs")  # lists of answers to one prompt
_SETTINGS = ("on", "off", "true", "false", "none", "auto", "low", "medium", "high")  # of reasoning
_PARAMETERS = ("model", "max_tokens", "max_completion_tokens", "temperature", "stream")
_SYSTEM = ("system", "system_prompt", "system_instruction", "instructions")


@dataclass
class Exchange:
    prompt: list[Message]
    answers: list[list[Message]] = field(default_factory=list)  # each follows the prompt
    options: dict[str, Any] = field(default_factory=dict)  # the request's own, for the template
    failed: bool = False
    tools: list[dict[str, Any]] = field(default_factory=list)
    is_request: bool = False


def read_exchange(record: Fields, *, with_tools: bool = False) -> Exchange:
    exchange, opened = Exchange([]), len(record.visit.opened)
    exchange.prompt = _prompt_in(record, exchange, nested=False)
    for fields in (record, *record.visit.opened[opened:]) if with_tools else ():
        exchange.tools = exchange.tools or read_tools(fields)
    # Beside a finished conversation, a plain answer is a copy or a reference, and no new turn.
    finished = bool(exchange.prompt) and exchange.prompt[-1]["role"] == "assistant"
    if not finished or record.find((*_PREFERRED, *_SAMPLES, *RESPONSES), list | dict):
        exchange.answers = _answers_in(record, exchange, nested="meta_info" in record.left)
    asked = [turn["content"] for turn in exchange.prompt if turn["role"] == "user"]
    for answer in exchange.answers[:1]:
        again = [turn["content"] for turn in answer if turn["role"] == "user"]
        if asked and asked[-1] in again:  # the answer is the whole conversation
            exchange.prompt = []
    return exchange


def _prompt_in(fields: Fields, exchange: Exchange, *, nested: bool) -> list[Message]:
    visit, turns = fields.visit, []
    exchange.options |= fields.take("chat_template_kwargs", kind=dict)[0] or {}
    exchange.is_request |= nested or any(name in fields.left for name in _PARAMETERS)
    if nested and is_message(fields.raw):
        return read_message(fields, "user")
    history, path = fields.take("history", kind=list)
    for pair in history or ():  # LLaMA-Factory's earlier rounds
        for role, turn in zip(("user", "assistant"), _pair(pair), strict=False):
            turns += read_messages([turn], path, role, visit)

    value, path = fields.take(*CHATS, "contents", kind=list)
    if value is None:
        value, path = fields.take(*QUESTIONS, kind=str | list)
        if isinstance(value, str) and (given := fields.take("input", kind=str)[0]):  # Alpaca's
            value = f"{value}\n\n{given}"
    if value is None:
        value, path = fields.take(*REQUESTS, kind=dict)
    if value is None:
        asks = nested or bool(fields.find(REPLIES))  # only then is "text" the prompt
        value, path = fields.take("input", "contents", *["text"] * asks, "user", kind=str | list)
    ids = fields.take(*PROMPT_IDS, kind=list)[0]

    if isinstance(value, Mapping):
        turns += _prompt_in(Fields(value, path, visit), exchange, nested=True)
    elif is_ids(value) or (not value and is_ids(ids)):
        turns.append({"role": "user", "content": "", "token_ids": tuple(value or ids or ())})
    elif value is not None:
        turns += read_messages(value if isinstance(value, list) else [value], path, "user", visit)
    return turns if turns and turns[0]["role"] == "system" else _system(fields) + turns


def _system(fields: Fields) -> list[Message]:
    value, path = fields.take(*_SYSTEM, kind=str | list)
    if value is None and (found := fields.take("system_instruction", kind=dict))[0]:
        value, path = Fields(*found, fields.visit).take("parts")  # Gemini's, whatever its role
    if not value:
        return []
    if not isinstance(value, list) or not (isinstance(value[0], Mapping) and is_message(value[0])):
        value = [{"role": "system", "content": value}]
    return read_messages(value, path, "system", fields.visit)


def _pair(value: object) -> list[object]:
    return value if isinstance(value, list) and len(value) == 2 else [value]


def _answers_in(fields: Fields, exchange: Exchange, *, nested: bool) -> list[list[Message]]:
    """`nested` where the object is known to be a response, so that its "text" is the answer."""
    visit = fields.visit
    if nested and fields.path:
        fields.counts = True
        if is_message(fields.raw):
            return [read_message(fields, "assistant")]
        if "delta" in fields.left:
            raise visit.error(
                "streamed chunks are not joined: log the finished answers, or read each chunk as "
                f"text with --column {fields.path}.delta.content"
            )
    if fields.left.get("error") or fields.left.get("type") in ("errored", "canceled", "expired"):
        exchange.failed = True
    fields.take(*PROMPT_IDS, kind=list)
    samples = fields.left.get(key := fields.find(_SAMPLES, list) or "")
    if samples and isinstance(samples[0], Mapping):
        samples, path = fields.take(key)
        return [answer for one in samples for answer in _answers(one, path, exchange, visit)]

    ids, _ = fields.take(*ANSWER_IDS, *["token_ids"] * nested, kind=list)
    value, path = fields.take(*_PREFERRED, *ANSWERS, "assistant")
    if value is None:
        value, path = fields.take(*RESPONSES, kind=dict)
    if value is None and nested:
        value, path = fields.take("body", "content", "turns", "text", "output_text")
    if isinstance(value, str) and path.endswith("generated_text") and exchange.prompt:
        value = value.removeprefix(exchange.prompt[-1]["content"])  # a pipeline repeats it
    answers = [] if value is None else _answers(value, path, exchange, visit)

    if ids and not is_ids(ids):
        raise visit.error(f"the token ids in {fields.path or 'the record'} are not all integers")
    if ids:
        answers = answers or [[{"role": "assistant", "content": ""}]]
        answers[0][-1]["token_ids"] = tuple(ids)
    thought = isinstance(value, str) and fields.take(*REASONING, kind=str)[0]
    if thought and thought.lower() not in _SETTINGS:
        answers[0][-1]["reasoning_content"] = thought
    return answers


def _answers(value: Any, path: str, exchange: Exchange, visit: Visit) -> list[list[Message]]:
    if isinstance(value, Mapping):
        answers = _answers_in(Fields(value, path, visit), exchange, nested=True)
        exchange.failed |= not answers
        return answers
    if is_ids(value):
        return [[{"role": "assistant", "content": "", "token_ids": tuple(value)}]]
    if isinstance(value, str) and not exchange.prompt and value.startswith("\n\nHuman: "):
        _, *cut = re.split(r"\n\n(Human|Assistant): ", value)  # Anthropic's preference transcripts
        value = [{"role": r, "content": text} for r, text in zip(cut[::2], cut[1::2], strict=True)]
    items = value if isinstance(value, list) else [value]
    return [turns] if (turns := read_messages(items, path, "assistant", visit)) else []
