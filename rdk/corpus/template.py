"""A chat template, and how it wants its messages.

Templates share no schema: one wants text as parts, another a call's arguments as a string, and each
has its own name for reasoning. So RDK renders a few short conversations and sees what comes out.
"""

import json
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

from rdk.corpus.documents import Message
from rdk.corpus.faults import Unskippable
from rdk.errors import RdkError, RdkWarning, first_line

# Stand-ins for text, which no template has in it or changes.
QUESTION, ANSWER, THOUGHT, TOOL, ARGUMENT = (f"rdk{n}probe" for n in range(5))
ASKED = [{"role": "user", "content": QUESTION}]
_REASONING = ("reasoning_content", "thinking", "reasoning", "thought", "part")
_NOT_OPTIONS = {"tokenize", "add_generation_prompt", "conversation", "messages", "return_tensors"}
_NULL_TEST = re.compile(r"""(\bcontent(?:['"]\])?)(?=\s+is\s+(?:not\s+)?none\b)""")


class Refusal(RdkError):
    """The template raised an error."""


class Calls(NamedTuple):
    """A way to hand a template tool calls."""

    as_string: bool  # the arguments
    null_content: bool
    short_ids: bool  # of nine characters


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, options: Mapping[str, Any], stop_ids: Collection[int]
    ) -> None:
        self.tokenizer, self.options, self._stop_ids = tokenizer, dict(options), stop_ids
        stops = {*(tokenizer.decode([token]) for token in stop_ids), tokenizer.eos_token}
        self.stops: tuple[str, ...] = tuple(stop for stop in stops if stop and stop.strip())
        self.source = str(tokenizer.chat_template or "")
        for name in options:
            if name in _NOT_OPTIONS:
                raise Unskippable(f"{name} is not an option of a chat template")
            if not re.search(rf"\b{re.escape(str(name))}\b", self.source):
                message = f"the chat template has no option {name}, which so changes nothing"
                if name == "tools":
                    message = "the chat template takes no tools, so the model is not told of them"
                warnings.warn(message, RdkWarning, stacklevel=2)

    @cached_property
    def unthinking(self) -> "ChatTemplate":
        """With its own switch for reasoning turned off, if it has one."""
        if "enable_thinking" not in self.source:
            return self
        return ChatTemplate(
            self.tokenizer, self.options | {"enable_thinking": False}, self._stop_ids
        )

    def render(self, messages: list[Message], *, ask: bool) -> str:
        """With `ask`, up to where the model would begin its answer."""
        turns = [turn for message in _with_callers(messages) for turn in self.split(message)]
        if len(turns) > 1 and turns[0]["role"] == "system" and not self._takes_system:
            turns[:2] = [turns[1] | {"content": f"{turns[0]['content']}\n\n{turns[1]['content']}"}]
        return self._apply([self._adapt(t, self.reasoning, self.calls) for t in turns], ask)

    @cached_property
    def wants_parts(self) -> bool:
        def shown(parts: bool) -> int:
            user, answer = ([_text(t)] if parts else t for t in (QUESTION, ANSWER))
            turns = [{"role": "user", "content": user}, {"role": "assistant", "content": answer}]
            text = self._try(turns)
            return 0 if "'text'" in text else (QUESTION in text) + (ANSWER in text)

        return shown(True) > shown(False)

    @cached_property
    def reasoning(self) -> str | None:
        """The field in which it takes reasoning, or "part"; None if it renders none."""
        answer = {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT}
        for key in _REASONING:
            text = self._try([self._adapt(turn, key, None) for turn in (*ASKED, answer)])
            if re.search(f"(?<!['\"]){THOUGHT}", text):  # and not as a dump of the part
                return key
        return None

    @cached_property
    def calls(self) -> Calls | None:
        """None if it renders no tool calls."""
        for short_ids, as_string, null_content in product((False, True), repeat=3):
            text = self._try_calls(form := Calls(as_string, null_content, short_ids), 1)
            as_python = "{'" in text and "{'" not in self.source
            if TOOL in text and ARGUMENT in text and not as_python:
                return form
        return None

    @cached_property
    def one_call_a_turn(self) -> bool:
        return bool(self.calls and f"{TOOL}1" not in self._try_calls(self.calls, 2))

    @cached_property
    def _takes_system(self) -> bool:
        turns = ({"role": "system", "content": THOUGHT}, *ASKED)
        return bool(self._try([self._adapt(turn, None, None) for turn in turns]))

    @cached_property
    def _refuses_all_three(self) -> bool:
        """Reasoning, text and a call in one turn, as gpt-oss does."""
        answer = self._adapt(probe_answer(calls=1), None, self.calls)
        return not self._try(
            [self._adapt(ASKED[0], None, None), answer | {str(self.reasoning): THOUGHT}]
        )

    @cached_property
    def header(self) -> tuple[str, str]:
        """What asks for an answer: the part that a finished turn has too, and the rest.

        The rest, such as `<think>`, is forced on the model and missing from its finished turn.
        """
        with suppress(Refusal):
            prompt = self.render(ASKED, ask=True).partition(QUESTION)[2]
            wholes = [
                self.render([*ASKED, probe_answer(thought=thought)], ask=False).partition(QUESTION)[
                    2
                ]
                for thought in ("", THOUGHT)
            ]
            shared = os.path.commonprefix([prompt, *wholes])  # noqa: RUF071
            if shared != prompt:  # two tags may begin alike
                shared = re.sub(r"<[^<>]*\Z|\[[^\[\]]*\Z", "", shared)
            return shared, prompt[len(shared) :]
        return "", ""

    @cached_property
    def ending(self) -> tuple[str, str]:
        """What it writes after an answer's stop token, and that token."""
        try:
            after = self.render([*ASKED, probe_answer()], ask=False).partition(ANSWER)[2]
            if stop := self._first_stop(after):
                return after.partition(stop)[2], stop
            if any(token in after for token in self.tokenizer.get_added_vocab()) or not self.source:
                return "", ""
            # GLM stops by writing the next role.
            after = self.render([*ASKED, probe_answer(), *ASKED], ask=False).partition(ANSWER)[2]
        except Refusal:
            after = ""
        return "", self._first_stop(after) or self.tokenizer.eos_token or ""

    @cached_property
    def _start(self) -> str:
        """What the tokenizer puts before a text, which a template would write itself."""
        (first, *_), ids = (
            self.tokenizer.encode("a", add_special_tokens=add) for add in (False, True)
        )
        return str(self.tokenizer.decode(ids[: ids.index(first)]))

    @cached_property
    def _mended(self) -> str | None:
        """Newer transformers drops a null content, by which some templates know a tool call."""
        if not isinstance(self.tokenizer.chat_template, str):
            return None
        return _NULL_TEST.sub(r"\1 | default(none)", self.source)

    def _first_stop(self, text: str) -> str:
        return min((stop for stop in self.stops if stop in text), key=text.index, default="")

    def split(self, message: Message) -> list[Message]:
        """Into a turn for each call, if the template renders no more."""
        if len(calls := message.get("tool_calls", ())) < 2 or not self.one_call_a_turn:
            return [message]
        later = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
        return [message | {"tool_calls": calls[:1]}, *later]

    def _adapt(self, message: Message, reasoning: str | None, form: Calls | None) -> Message:
        turn = {key: value for key, value in message.items() if key != "token_ids"}
        text, thought = turn["content"], turn.pop("reasoning_content", "")
        calls = turn.pop("tool_calls", None)
        if calls and not form:
            text = "\n".join(filter(None, [text.removesuffix("\n"), spelt_out(calls)]))
        turn["content"] = [_text(text)] if self.wants_parts else text
        if thought and reasoning == "part":
            turn["content"] = [{"type": "thinking", "thinking": thought}, _text(text)]
        elif thought and reasoning and not (calls and text and self._refuses_all_three):
            turn[reasoning] = thought
        if calls and form:
            turn["tool_calls"] = [_call(call, form) for call in calls]
            turn["content"] = None if form.null_content else turn["content"]
        if turn["role"] == "tool" and form:
            turn["tool_call_id"] = _id(turn.get("tool_call_id"), form)
        if turn["role"] == "developer" and "developer" not in self.source:
            turn["role"] = "system"
        return turn

    def _try_calls(self, form: Calls, number: int) -> str:
        answer = probe_answer("", calls=number)
        return self._try([self._adapt(turn, None, form) for turn in (*ASKED, answer)])

    def _try(self, turns: list[Message]) -> str:
        with suppress(Refusal):
            return self._apply(turns, False)
        return ""

    def _apply(self, turns: list[Message], ask: bool) -> str:
        if not self.source:
            return self._start + "\n\n".join(str(t["content"]) for t in turns) + "\n\n" * ask
        try:
            render = partial(self.tokenizer.apply_chat_template, chat_template=self._mended)
            return str(render(turns, tokenize=False, add_generation_prompt=ask, **self.options))
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise Refusal(f"the chat template refuses it: {first_line(error)}") from error


def probe_answer(text: str = ANSWER, thought: str = "", calls: int = 0) -> Message:
    answer: Message = {"role": "assistant", "content": text, "reasoning_content": thought}
    functions = [{"name": f"{TOOL}{n}", "arguments": {"a": ARGUMENT}} for n in range(calls)]
    made = [{"id": "call_with_a_long_id", "type": "function", "function": f} for f in functions]
    return answer | {"tool_calls": made} if calls else answer


def spelt_out(calls: list[dict[str, Any]]) -> str:
    """For a template that has no markup for them."""
    return "\n".join(_json(call["function"]) for call in calls)


def _with_callers(messages: list[Message]) -> Iterator[Message]:
    """Templates look a result up by its call's id or name, and some layouts give neither."""
    waiting: list[dict[str, Any]] = []
    for message in messages:
        waiting = list(message.get("tool_calls", waiting))
        if message["role"] == "tool" and waiting:
            call = waiting.pop(0)
            if "tool_call_id" not in message:
                message = {"tool_call_id": call["id"], "name": call["function"]["name"], **message}
        yield message


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _call(call: dict[str, Any], form: Calls) -> dict[str, Any]:
    function = call["function"]
    if form.as_string and not isinstance(function["arguments"], str):
        function = function | {"arguments": _json(function["arguments"])}
    return call | {"id": _id(call["id"], form), "function": function}


def _id(given: object, form: Calls) -> str:
    return str(given or "")[-9:].rjust(9, "0") if form.short_ids or not given else str(given)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
