"""One conversation, as each API writes it.

A conversation is a list of rounds: a question, and the `Answer` to it. Any call gets the result
"done", and is followed by no further answer in its round.
"""

import json
from typing import NamedTuple


class Answer(NamedTuple):
    text: str
    thought: str = ""
    calls: tuple = ()  # of (name, arguments)


def _openai(answer):
    calls = [
        {"id": "c", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for name, given in answer.calls
    ]
    return {
        "role": "assistant",
        "content": answer.text or None,
        "reasoning_content": answer.thought or None,
        "tool_calls": calls or None,
    }


def _anthropic(answer):
    thoughts = [{"type": "thinking", "thinking": answer.thought, "signature": "c2ln"}]
    calls = [{"type": "tool_use", "id": "c", "name": n, "input": a} for n, a in answer.calls]
    text = [{"type": "text", "text": answer.text}] * bool(answer.text)
    return {"role": "assistant", "content": thoughts * bool(answer.thought) + text + calls}


def _gemini(answer):
    parts = [{"text": answer.thought, "thought": True}] * bool(answer.thought)
    parts += [{"text": answer.text}] * bool(answer.text)
    calls = [{"functionCall": {"name": name, "args": given}} for name, given in answer.calls]
    return {"role": "model", "parts": parts + calls}


def _responses(answer):
    summary = [{"type": "summary_text", "text": answer.thought}]
    items = [{"type": "reasoning", "id": "rs", "summary": summary}] * bool(answer.thought)
    content = [{"type": "output_text", "text": answer.text, "annotations": []}]
    items += [{"type": "message", "role": "assistant", "content": content}] * bool(answer.text)
    return items + [
        {"type": "function_call", "call_id": "c", "name": name, "arguments": json.dumps(given)}
        for name, given in answer.calls
    ]


def _harmony(answer):
    def said(channel, text, **more):
        content = [{"type": "text", "text": text}]
        return [{"role": "assistant", "channel": channel, "content": content, **more}] * bool(text)

    turns = said("analysis", answer.thought)
    turns += said("commentary" if answer.calls else "final", answer.text)
    for name, given in answer.calls:
        turns += said("commentary", json.dumps(given), recipient=f"functions.{name}")
    return turns


def _sharegpt(answer):
    calls = json.dumps(_openai(answer)["tool_calls"]) if answer.calls else ""
    return {"from": "gpt", "value": answer.text, "reasoning": answer.thought, "tool_calls": calls}


def _user(text):
    return {"role": "user", "content": text}


_TOOL = {"role": "tool", "tool_call_id": "c", "content": "done"}
_RESULT = {"functionResponse": {"name": "f", "response": {"state": "done"}}}
# A question, an answer and a tool's result.
_DIALECTS = {
    "openai": (_user, _openai, _TOOL),
    "anthropic": (
        _user,
        _anthropic,
        _user([{"type": "tool_result", "tool_use_id": "c", "content": "done"}]),
    ),
    "gemini": (
        lambda text: {"role": "user", "parts": [{"text": text}]},
        _gemini,
        {"role": "user", "parts": [_RESULT]},
    ),
    "responses": (
        lambda text: _user([{"type": "input_text", "text": text}]),
        _responses,
        {"type": "function_call_output", "call_id": "c", "output": "done"},
    ),
    "harmony": (_user, _harmony, {"role": "tool", "name": "functions.f", "content": "done"}),
    "sharegpt": (
        lambda text: {"from": "human", "value": text},
        _sharegpt,
        {"from": "observation", "value": "done"},
    ),
}


def _written(rounds, dialect):
    """The messages up to the last answer, and that answer's."""
    ask, say, result = _DIALECTS[dialect]
    turns, said = [], []
    for number, (question, answer) in enumerate(rounds):
        turns += said + [result] * len(rounds[number - 1][1].calls) * bool(number) + [ask(question)]
        said = say(answer) if isinstance(say(answer), list) else [say(answer)]
    return turns, said


def spellings(rounds):
    """By name, a record that holds the conversation."""
    asked, said = {}, {}
    for dialect in _DIALECTS:
        asked[dialect], said[dialect] = _written(rounds, dialect)
    request = {"model": "My Model 2", "messages": asked["openai"], "temperature": 0.5}
    choice = {"index": 0, "message": said["openai"][0], "finish_reason": "stop"}
    completion = {"id": "c1", "object": "chat.completion", "choices": [choice]}
    message = {"id": "m1", "type": "message", "stop_reason": "end_turn", **said["anthropic"][0]}
    candidate = {"content": said["gemini"][0], "finishReason": "STOP"}
    whole = {dialect: asked[dialect] + said[dialect] for dialect in _DIALECTS}
    return {
        "openai": {"messages": whole["openai"]},
        "anthropic": {"model": "m", "max_tokens": 9, "messages": whole["anthropic"]},
        "gemini": {"contents": whole["gemini"]},
        "responses": {"model": "m", "input": whole["responses"]},
        "harmony": {"messages": whole["harmony"]},
        "sharegpt": {"id": "a_1", "conversations": whole["sharegpt"]},
        "a bare list": whole["openai"],
        "a proxy's log": {"request_id": "r1", "request": request, "response": completion},
        "bodies as strings": {
            "request_body": json.dumps(request),
            "response_body": json.dumps(completion),
        },
        "request and completion in one": request | completion,
        "messages and completion": request | {"response": completion},
        "a joined batch": {
            "custom_id": "1",
            "body": request,
            "response": {"status_code": 200, "body": completion},
        },
        "anthropic's batch": {
            "custom_id": "1",
            "params": {"messages": asked["anthropic"]},
            "result": {"type": "succeeded", "message": message},
        },
        "gemini's batch": {
            "key": "1",
            "request": {"contents": asked["gemini"]},
            "response": {"candidates": [candidate], "modelVersion": "g"},
        },
        "a response": {
            "object": "response",
            "input": asked["responses"],
            "output": said["responses"],
        },
        "a preference": {
            "prompt": asked["openai"],
            "chosen": said["openai"],
            "rejected": "Not so.",
        },
        "whole preferences": {"prompt": rounds[0][0], "chosen": whole["openai"], "rejected": []},
        "openai's preference": {
            "input": {"messages": asked["openai"]},
            "preferred_output": said["openai"],
            "non_preferred_output": [{"role": "assistant", "content": "Not so."}],
        },
    }
