"""Messages in the spellings of OpenAI, Anthropic, Gemini, harmony and ShareGPT, read into one."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rdk.corpus.documents import Message
from rdk.corpus.fields import Fields, Visit, field_name, json_or_text
from rdk.corpus.unread import texts_in


def _by_word(table: Mapping[str, str]) -> dict[str, str]:
    return {word: meaning for meaning, words in table.items() for word in words.split()}


_ROLES = _by_word(
    {
        "system": "system",
        "developer": "developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt bing bard bot chatbot ai model function_call tool_call "
        "assistant_analysis assistant_commentary assistant_final",
        "tool": "tool observation function function_response tool_response ipython environment",
        "setting": "assistant_reasoning_effort",
    }
)
# Tools that the server of the Responses API runs itself.
_BUILT_IN = [f"{tool}_call" for tool in ("mcp", "web_search", "file_search", "code_interpreter")]
_PARTS = _by_word(
    {
        "text": "text input_text output_text summary_text reasoning_text refusal developer_content",
        "reasoning": "thinking reasoning reasoning.text reasoning.summary",
        "call": "tool_use server_tool_use mcp_tool_use function_call tool_call custom_tool_call "
        f"executable_code {' '.join(_BUILT_IN)}",
        "result": "tool_result mcp_tool_result function_response function_call_output "
        "custom_tool_call_output code_execution_result web_search_tool_result",
        "no text": "image image_url input_image audio audio_url input_audio video video_url file "
        "input_file document inline_data file_data redacted_thinking reasoning.encrypted "
        "system_content",
    }
)
_TEXT = ("text", "value", "content", "refusal", "instructions")
_ARGUMENTS = ("arguments", "input", "args", "parameters", "code", "action", "queries")
_OURS = ("token_ids", "tool_calls", "reasoning_content")  # never passed on as they came
REASONING = ("reasoning_content", "reasoning", "thinking", "reasoning_details")


@dataclass
class _Turn:
    role: str
    text: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)  # such as "name", which templates may use
    continued: bool = False  # whether the assistant's next item belongs to this turn

    def message(self) -> Message:
        message = {**self.extras, "role": self.role, "content": "".join(self.text)}
        # Some servers send the same reasoning under two names.
        if reasoning := "".join(dict.fromkeys(self.thoughts)):
            message["reasoning_content"] = reasoning
        return message | {"tool_calls": self.calls} if self.calls else message


def is_message(value: Mapping[Any, Any]) -> bool:
    return any(value.get(key) for key in ("role", "from", "parts", "tool_calls"))


def gathered(records: Iterable[tuple[int, Any]], most: int) -> Iterator[tuple[int, object]]:
    """Records that are each a message, joined into conversations. Any others pass as they are.

    A conversation ends before a system message, and before a question once it has `most` messages.
    """
    held: list[Any] = []
    first, last = 0, ""
    for number, record in records:
        role = _role_of(record)
        asks = role == "user" and last != "system" and (last == "user" or len(held) >= most)
        if held and (role in ("", "system") or asks or len(held) >= 1024):
            yield first, held
            held = []
        if role:
            first, last = first if held else number, role
            held.append(record)
        else:
            yield number, record
    if held:
        yield first, held


def _role_of(record: object) -> str:
    if isinstance(record, dict):
        for role, content in (("role", "content"), ("role", "parts"), ("from", "value")):
            if role in record and content in record:
                return _ROLES.get(field_name(str(record[role])), "")
    return ""


def read_messages(items: list[Any], path: str, role: str, visit: Visit) -> list[Message]:
    """`role` is that of an item which names none."""
    reader = _Messages(visit)
    for item in items:
        if isinstance(item, str):
            reader.turns.append(_Turn(role, [item]))
        elif isinstance(item, Mapping):
            reader.add(Fields(item, path, visit), role)
        else:
            raise visit.error(f"each message needs a role and text content, in {path or 'a list'}")
    return reader.messages()


def read_message(fields: Fields, role: str) -> list[Message]:
    """More than one, where it carries the results of tools."""
    reader = _Messages(fields.visit)
    reader.add(fields, role)
    return reader.messages()


class _Messages:
    def __init__(self, visit: Visit) -> None:
        self.visit = visit
        self.turns: list[_Turn] = []

    def messages(self) -> list[Message]:
        return [turn.message() for turn in self.turns]

    def add(self, fields: Fields, default: str) -> None:
        given, path = fields.take("role", "from", "speaker", kind=str)
        if given is None and (author := fields.take("author", kind=dict))[0]:  # harmony's
            given, path = Fields(*author, self.visit).take("role", kind=str)
        if given is None and fields.left.get("type") in ("human", "ai", "system", "tool"):
            given = fields.left["type"]  # as LangChain names a role
        if given is None and fields.left.get("type", "message") != "message":
            self._add_item(fields, default)
            return
        if given is None and not fields.find(("parts", "type", "tool_calls")):
            has = ", ".join(fields.left) or "nothing"
            raise self.visit.error(
                f"each message needs a role and text content, but {fields.path or 'one'} has "
                f"{has}: --rename or --column says what to read"
            )
        name = self.visit.names.of(default if given is None else given)
        if name is None or _ROLES.get(name) == "setting":
            fields.left.clear()
        elif name in _ROLES or name.startswith("functions."):  # harmony names a result by its tool
            self._add_turn(fields, name)
        else:
            raise self.visit.error(
                f"the role {given!r} in {path} is unknown: --rename {given}=assistant or "
                f"--rename {given}=user reads it, and --ignore {given} leaves it out"
            )

    def _add_turn(self, fields: Fields, name: str) -> None:
        turn = _Turn(_ROLES.get(name, "tool"))
        fields.counts = turn.role == "assistant"
        content, path = fields.take("content", "value", "parts", "text", kind=object)
        results = len(self.turns)
        self._read_content(_as_parts(content) if turn.role == "tool" else content, path, turn)
        while (found := fields.take(*REASONING))[0] is not None:
            turn.thoughts.append(self._text_of(*found, turn.role))
        if refusal := fields.take("refusal", kind=str)[0]:
            turn.text.append(refusal)
        for key in ("tool_calls", "function_call"):
            calls, path = fields.take(key)
            turn.calls += [self._call(call, path) for call in _as_list(calls or [])]

        text = "".join(turn.text)
        channel = fields.take("channel", kind=str)[0] or name.partition("assistant_")[2]
        recipient = fields.take("recipient", kind=str)[0]
        if turn.role == "assistant" and recipient not in (None, "all", "user"):
            turn.text, turn.continued = [], True
            turn.calls.append(_call(None, recipient.removeprefix("functions."), text))
        elif name.endswith("_call") and not isinstance(calls := json_or_text(text), str):
            turn.text, turn.calls = [], [self._call(call, path) for call in _as_list(calls)]
        elif turn.role == "assistant" and channel in ("analysis", "commentary"):
            turn.continued = True
            if channel == "analysis":
                turn.text, turn.thoughts = [], [*turn.thoughts, text]
        turn.extras = {k: v for k, v in fields.left.items() if k not in _OURS}
        if len(self.turns) == results or text:  # else it only carried results
            self._append(turn)

    def _add_item(self, fields: Fields, default: str) -> None:
        """The Responses API lists reasoning and calls beside its messages, with no role."""
        kind = _PARTS.get(self.visit.names.of(str(fields.left["type"])) or "")
        turn = _Turn("assistant" if kind in ("reasoning", "call") else default)
        self._read_part(fields, turn)
        turn.continued = not turn.calls
        if self.turns and self.turns[-1].role == turn.role == "assistant" and turn.calls:
            self.turns[-1].continued = True
        if turn.text or turn.thoughts or turn.calls:
            self._append(turn)

    def _append(self, turn: _Turn) -> None:
        if self.turns and self.turns[-1].continued and self.turns[-1].role == turn.role:
            last = self.turns.pop()
            turn.text = [*last.text, *["\n"] * (any(last.text) and any(turn.text)), *turn.text]
            turn.thoughts, turn.calls = last.thoughts + turn.thoughts, last.calls + turn.calls
        self.turns.append(turn)

    def _read_content(self, content: object, path: str, turn: _Turn) -> None:
        for part in _as_list(content):
            if isinstance(part, str):
                turn.text.append(part)
            elif isinstance(part, Mapping):
                self._read_part(Fields(part, path, self.visit), turn)
            elif part is not None:
                raise self.visit.error(f"each message needs a role and text content, in {path}")

    def _read_part(self, part: Fields, turn: _Turn) -> None:
        part.counts = turn.role == "assistant"
        given = part.take("type", kind=str)[0]
        # Gemini gives a part no type, and names its one field for what it holds.
        name = self.visit.names.of(given or part.find(_PARTS) or "text")
        kind = _PARTS.get(name or "")
        if kind == "text":
            into = turn.thoughts if part.left.get("thought") is True else turn.text
            into.append(self._text_of(*part.take(*_TEXT, "parts"), turn.role))
            if not into[-1]:
                self._refuse_unread(part, given)
        elif kind == "reasoning":
            found = [part.take(key) for key in (*REASONING, *_TEXT, "summary")]
            texts = [self._text_of(value, path, turn.role) for value, path in found]
            turn.thoughts += filter(None, texts[:-1] if any(texts[:-1]) else texts)  # or a summary
            part.take("encrypted_content")
        elif kind in ("call", "result"):
            inner, path = part.take(str(name), kind=dict)
            body = part if inner is None else Fields(inner, path, self.visit)
            if name in _BUILT_IN:
                body.left.setdefault("name", name.removesuffix("_call"))
                body.counts = False  # the rest is its result
            if kind == "call":
                turn.calls.append(self._call_in(body))
            else:
                self.turns.append(self._result(body))
        elif kind == "no text":
            part.counts = False
        elif name is None:
            part.left.clear()
        else:
            self._refuse_unread(part, given)

    def _refuse_unread(self, part: Fields, kind: str | None) -> None:
        for key, value in part.unread():
            for path, _ in texts_in(key, value, part.path, self.visit.names):
                name = kind if kind and kind not in _PARTS else key
                raise self.visit.error(
                    f"a part of the type {kind or 'text'!r} has {path}, which was not read: "
                    f"--rename {name}=text reads it, and --ignore {name} leaves it out"
                )

    def _text_of(self, content: object, path: str, role: str) -> str:
        if isinstance(content, str):
            return content
        self._read_content(content, path, inner := _Turn(role))
        return "".join(inner.thoughts + inner.text + [json.dumps(call) for call in inner.calls])

    def _call(self, call: object, path: str) -> dict[str, Any]:
        if not isinstance(call := json_or_text(call), Mapping):
            raise self.visit.error(f"each tool call needs a function's name, in {path}")
        return self._call_in(Fields(call, path, self.visit))

    def _call_in(self, call: Fields) -> dict[str, Any]:
        inner, path = call.take("function", "custom", kind=dict)
        function = call if inner is None else Fields(inner, path, self.visit)
        name = function.take("name", "language", kind=object)[0]  # Gemini runs code by its language
        if name is None:
            raise self.visit.error(f"each tool call needs a function's name, in {call.path}")
        arguments = function.take(*_ARGUMENTS)[0]
        return _call(call.take("call_id", "id", kind=object)[0], str(name), arguments)

    def _result(self, result: Fields) -> _Turn:
        result.counts = False
        value, path = result.take("content", "output", "response")
        text = self._text_of(_as_parts(value), path, "tool")
        extras = {
            "tool_call_id": result.take("tool_use_id", "call_id", "id")[0],
            "name": result.take("name")[0],
        }
        return _Turn("tool", [text], extras={k: v for k, v in extras.items() if v})


def _call(identifier: object, name: str, arguments: object) -> dict[str, Any]:
    # OpenAI sends the arguments as a string, which templates would quote a second time.
    function = {"name": name, "arguments": json_or_text(arguments or {})}
    return {"id": identifier, "type": "function", "function": function}


def _as_parts(result: object) -> object:
    """A tool may answer with any JSON at all."""
    is_parts = isinstance(result, list) and all(
        isinstance(part, Mapping) and str(part.get("type")) in _PARTS for part in result
    )
    if result is None or is_parts or isinstance(result, str):
        return result
    return json.dumps(result, ensure_ascii=False, default=str)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
