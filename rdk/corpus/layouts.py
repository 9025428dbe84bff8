"""The layouts that a record may have. docs/data.md describes each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rdk.corpus.exchanges import (
    ANSWER_IDS,
    ANSWERS,
    CHATS,
    PROMPT_IDS,
    QUESTIONS,
    REPLIES,
    REQUESTS,
    RESPONSES,
)
from rdk.corpus.fields import field_name

TEXT, IDS = ("text", "content"), ("input_ids", "token_ids")
WRAPPERS = ("data", "records", "rows", "items", "examples", "train", "results", "instances")
KNOWN_FIELDS = frozenset((*CHATS, *IDS, *TEXT, *QUESTIONS, *ANSWERS, "chosen"))
_OF_AN_API = {*KNOWN_FIELDS, *PROMPT_IDS, *ANSWER_IDS, *REQUESTS, *RESPONSES}
_OF_AN_API |= {"choices", "candidates", "contents", "outputs", "role"}

Shape = Callable[[Any], bool]


def _a(kind: Any) -> Shape:
    return lambda value: isinstance(value, kind)


def _objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _an_api_body(value: object) -> bool:
    return isinstance(value, Mapping) and not _OF_AN_API.isdisjoint(map(field_name, value))


def _records(value: Any) -> bool:
    if _objects(value):
        return not {"role", "from"} & value[0].keys()
    return isinstance(value, list) and bool(value) and isinstance(value[0], str | list)


_TEXTS, _LIST, _OBJECT, _ANY = _a(str | list), _a(list), _a(dict), _a(object)


@dataclass(frozen=True)
class Layout:
    name: str
    needs: Mapping[tuple[str, ...], Shape]  # of each group of fields, one with that shape
    # A "log" is an exchange in which a request may have gone unanswered.
    holds: Literal["exchange", "log", "message", "ids", "text", "records"] = "exchange"

    def fits(self, fields: Mapping[str, Any]) -> bool:
        return all(
            any(name in fields and shape(fields[name]) for name in names)
            for names, shape in self.needs.items()
        )


SGLANG_LOG = Layout("SGLang request log", {("obj",): _OBJECT, ("event", "rid"): _ANY}, "log")
_BATCH: dict[tuple[str, ...], Shape] = {("custom_id",): _ANY}

# The first that fits is chosen.
LAYOUTS = (
    SGLANG_LOG,
    Layout("OpenAI batch results", {**_BATCH, ("response", "error"): _OBJECT}, "log"),
    Layout("OpenAI batch requests", {**_BATCH, ("body",): _OBJECT}),
    Layout("Anthropic batch", {**_BATCH, ("params", "result"): _OBJECT}, "log"),
    Layout("preference pairs", {("chosen", "preferred_output"): _a(str | list | dict)}),
    Layout("chat messages", {CHATS: _LIST}),
    Layout("OpenAI completions", {("choices",): _objects}),
    Layout("Gemini messages", {("contents", "candidates"): _objects}),
    Layout("vLLM outputs", {("outputs",): _objects}),
    Layout("SGLang outputs", {("meta_info",): _OBJECT, ("text", "output_ids"): _TEXTS}),
    Layout("generated token ids", {ANSWER_IDS: _LIST}),
    Layout("token ids", {IDS: _LIST}, "ids"),
    Layout("prompt and answer", {("input",): _objects, ANSWERS: _a(str)}),
    Layout("Responses API", {("input", "output"): _objects}),
    Layout("single messages", {("role",): _ANY, ("content", "parts"): _objects}, "message"),
    Layout("request and response log", {(*REQUESTS, *RESPONSES): _an_api_body}, "log"),
    Layout("prompt and answer", {QUESTIONS: _TEXTS, ANSWERS: _a(str | list | dict)}),
    Layout("prompt and answer", {("text",): _a(str), REPLIES: _a(str)}),
    Layout("text", {TEXT: _TEXTS}, "text"),
    Layout("prompts", {(*QUESTIONS, *PROMPT_IDS): _TEXTS}),
    Layout("Responses API", {("input",): _TEXTS, ("model", "instructions"): _ANY}),
    Layout("prompt and answer", {("input", "user"): _TEXTS, (*ANSWERS, "assistant"): _TEXTS}),
    Layout("wrapped records", {WRAPPERS: _records}, "records"),
)
