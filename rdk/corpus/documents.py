"""Recognising what a record holds: plain text or a conversation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rdk.errors import RdkError

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_TEXT = ("text", "content")
_QUESTIONS = ("prompt", "instruction", "question")
_ANSWERS = ("completion", "response", "output", "answer")
_LABELS = ("category", "id", "language")


@dataclass(frozen=True)
class Document:
    content: str | list[Message]
    where: str  # file and line, for errors
    category: str
    # A long text comes in pieces, and only its ends get the tokenizer's special tokens.
    opens: bool = True
    closes: bool = True


def to_document(record: object, where: str, category: str) -> Document:
    """`category` stands in for a record that names none of its own."""
    if isinstance(record, str):
        return Document(record, where, category)
    if not isinstance(record, Mapping):
        raise RdkError(f"{where}: expected an object or a string, found {type(record).__name__}")
    fields = _fields(record)
    return Document(_content(fields, where), where, str(fields.get("category", category)))


def _fields(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in record.items() if value is not None}


def _content(fields: dict[str, Any], where: str) -> str | list[Message]:
    for key in ("messages", "conversations", "conversation"):
        if isinstance(fields.get(key), list):
            return [_message(message, where) for message in fields[key]]
    if isinstance(turns := fields.get("turns"), list):
        return [_message({"role": "user", "content": turn}, where) for turn in turns]
    strings = {key: value for key, value in fields.items() if isinstance(value, str)}
    question, answer, text = (
        next((strings[key] for key in keys if key in strings), None)
        for keys in (_QUESTIONS, _ANSWERS, _TEXT)
    )
    if question is not None and (answer is not None or text is None):
        asked = "\n\n".join(filter(None, [question, strings.get("input")]))
        reply = [] if answer is None else [{"role": "assistant", "content": answer}]
        return [{"role": "user", "content": asked}, *reply]
    if text is not None:
        return text
    choices = [key for key in strings if key not in _LABELS]
    if len(choices) == 1 and not any(key in fields for key in _TEXT):
        return strings[choices[0]]
    raise RdkError(
        f"{where}: cannot tell which field is the text among {', '.join(fields) or 'none'}: "
        'name a string field "text"'
    )


def _message(message: object, where: str) -> Message:
    """OpenAI's or ShareGPT's spelling, to what chat templates take."""
    fields = _fields(message) if isinstance(message, Mapping) else {}
    role = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", ""))
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        content = "".join(str(part.get("text") or "") for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise RdkError(f"{where}: each message needs a role and text content")
    return {**fields, "role": _ROLES.get(role.lower(), role.lower()), "content": content}
