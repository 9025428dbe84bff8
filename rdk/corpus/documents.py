"""Recognising what a record holds: plain text, a conversation or token ids."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rdk.corpus.faults import MAX_RECORD, Unskippable, too_long
from rdk.errors import RdkError

Message = dict[str, Any]
Content = str | list[Message] | tuple[int, ...]

_ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(
        ["gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"], "assistant"
    ),
    **dict.fromkeys(["observation", "function"], "tool"),
}
_LISTS = ("messages", "conversations", "conversation", "turns", "input_ids", "token_ids")
_TEXT = ("text", "content")
_QUESTIONS = ("prompt", "instruction", "question")
_ANSWERS = ("completion", "response", "output", "answer")
_LABELS = ("category", "id", "language")
_NUMBER = re.compile(r"[\d.,:/ -]+")
KNOWN_FIELDS = frozenset(_LISTS + _TEXT + _QUESTIONS + _ANSWERS)


@dataclass(frozen=True)
class Document:
    content: Content
    where: str  # file and line, for errors
    category: str
    # A long text comes in pieces, and only its ends get the tokenizer's special tokens.
    opens: bool = True
    closes: bool = True


@lru_cache(maxsize=1024)
def field_name(key: object) -> str:
    return str(key).strip().lower().replace(" ", "_")


def to_document(record: object, where: str, category: str, column: str | None = None) -> Document:
    """`category` stands in for a record that names none of its own."""
    if isinstance(record, Mapping):
        fields = _fields(record)
        category = str(fields.get("category", "")).strip() or category
        content = _content(fields, where) if column is None else _column(fields, column, where)
    else:
        content = _value(record, where)
    texts = [m["content"] for m in content] if isinstance(content, list) else [content]
    if sum(map(len, texts)) > MAX_RECORD:
        raise too_long(where)
    return Document(content, where, category)


def _fields(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {field_name(key): value for key, value in record.items() if value is not None}


def _column(fields: dict[str, Any], column: str, where: str) -> Content:
    if (key := field_name(column)) not in fields:
        raise RdkError(f"{where}: no {column!r} among {', '.join(fields) or 'its fields'}")
    return _value(_parsed(fields[key]) if key in _LISTS else fields[key], where)


def _parsed(value: object) -> object:
    """A table holds a list as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _value(value: object, where: str) -> Content:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise RdkError(f"{where}: expected text, messages or token ids, not {type(value).__name__}")
    if all(type(item) is int for item in value):
        return tuple(value)
    turns = ({"role": "user", "content": x} if isinstance(x, str) else x for x in value)
    return [_message(turn, where) for turn in turns]


def _content(fields: dict[str, Any], where: str) -> Content:
    for key in _LISTS:
        if isinstance(value := _parsed(fields.get(key)), list):
            return _with_system(_value(value, where), fields)
    texts, questions, answers = (
        [key for key in keys if isinstance(fields.get(key), str | list)]
        for keys in (_TEXT, _QUESTIONS, _ANSWERS)
    )
    if questions and (answers or not texts):
        return _with_system(_exchange(fields, questions[0], answers, where), fields)
    if not texts and (wrong := [key for key in fields if key in KNOWN_FIELDS - set(_ANSWERS)]):
        raise RdkError(f"{where}: {wrong[0]!r} holds neither text, messages nor token ids")
    choices = (texts + questions) or [key for key in fields if _could_be_text(key, fields[key])]
    # Numbers and dates are the text only where nothing else is.
    choices = [
        key for key in choices if key in KNOWN_FIELDS or not _NUMBER.fullmatch(str(fields[key]))
    ] or choices
    if len(choices) == 1:
        return _value(fields[choices[0]], where)
    if not choices:
        raise RdkError(f"{where}: no text among {', '.join(fields) or 'its fields'}")
    raise Unskippable(f"{where}: the text could be {' or '.join(choices)}: choose with --column")


def _could_be_text(key: str, value: object) -> bool:
    if isinstance(value, list):
        return key in ("ids", "tokens") and all(type(item) is int for item in value)
    return isinstance(value, str) and key not in _LABELS


def _exchange(
    fields: dict[str, Any], question: str, answers: list[str], where: str
) -> list[Message]:
    """Alpaca's instruction, input and output, or a prompt and its completion."""
    messages = []
    for key, role in [(question, "user"), *((answer, "assistant") for answer in answers[:1])]:
        value = fields[key]
        if role == "user" and isinstance(value, str) and fields.get("input"):
            value = f"{value}\n\n{fields['input']}"
        for turn in value if isinstance(value, list) else [value]:
            turn = {"role": role, "content": turn} if isinstance(turn, str) else turn
            messages.append(_message(turn, where))
    return messages


def _with_system(content: Content, fields: dict[str, Any]) -> Content:
    system = fields.get("system")
    if isinstance(content, list) and isinstance(system, str) and system:
        return [{"role": "system", "content": system}, *content]
    return content


def _message(message: object, where: str) -> Message:
    """OpenAI's or ShareGPT's spelling, to what chat templates take."""
    fields = _fields(message) if isinstance(message, Mapping) else {}
    role = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", ""))
    thoughts = [fields.pop(key, "") for key in ("reasoning_content", "reasoning", "thinking")]
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        thoughts += [part.get("thinking") for part in content]
        content = "".join(str(part.get("text") or "") for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise RdkError(f"{where}: each message needs a role and text content")

    calls = fields.pop("tool_calls", None) or list(
        filter(None, [fields.pop("function_call", None)])
    )
    if role == "function_call" and isinstance(call := _json_or_text(content), dict):
        calls, content = [call], ""
    if calls:
        fields["tool_calls"] = [_tool_call(call, where) for call in calls]
    if reasoning := "".join(thought for thought in thoughts if isinstance(thought, str)):
        fields["reasoning_content"] = reasoning
    return {**fields, "role": _ROLES.get(role.lower(), role.lower()), "content": content}


def _tool_call(call: object, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or "name" not in function:
        raise RdkError(f"{where}: each tool call needs a function's name")
    # OpenAI sends the arguments as a string, which templates would quote a second time.
    arguments = _json_or_text(function.get("arguments") or {})
    named = {"name": str(function["name"]), "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": named}


def _json_or_text(value: Any) -> object:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value
