"""The requests in what SGLang and vLLM log, among their other lines."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from rdk.corpus.faults import Faults
from rdk.corpus.fields import Fields
from rdk.corpus.text import TextFile
from rdk.errors import RdkError, first_line

_STRING = r"""(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""  # as `repr` writes one
_IDS = r"\[[\d, ]*+\]"
_TIME = r"^[^\n'\"]{0,120}?\d\d:\d\d:\d\d[^\n'\"]{0,80}?\] "  # and whatever Docker puts before it
_SGLANG = re.compile(_TIME + r'(?:(?P<json>\{"timestamp")|Finish: obj=\w+\()', re.MULTILINE)
_VLLM = re.compile(
    _TIME + r"(?:Received request|Request|Generated response) (?P<id>[^\s:]+)"
    rf"(?: details| \(streaming complete\))?: (?P<side>prompt|output): (?P<text>{_STRING}|None)"
    rf"(?:, output_token_ids: (?P<ids>{_IDS}))?",
    re.MULTILINE,
)
# Its start may be all start-up messages.
_SIGNS = re.compile(
    _TIME + r"(server_args=ServerArgs\(|Receive: obj=|vLLM API server|Received request \S+: param)",
    re.MULTILINE,
)
_PROMPT = re.compile(rf"\btext=({_STRING}|None)( \.\.\. )?(?:, input_ids=({_IDS})(?! \.))?")
_OUT = re.compile(
    rf", out=\{{(?:'text': ({_STRING})( \.\.\. {_STRING})?, )?(?:'output_ids': ({_IDS})( \.)?)?"
)
_CUT_AT = 1024  # characters or ids that SGLang keeps of each end, at --log-requests-level 2
_WHOLE = "start SGLang with --log-requests-level 3"
_IN_FLIGHT = 1 << 14  # prompts held while their answers may yet come


def is_server_log(start: str) -> bool:
    return any(pattern.search(start) for pattern in (_SIGNS, _SGLANG, _VLLM))


def log_records(file: TextFile, faults: Faults) -> Iterator[tuple[int, object]]:
    """SGLang's as its JSON format has them, and vLLM's as its offline outputs."""
    asked: dict[str, tuple[int, dict[str, Any]]] = {}
    for line, text in enumerate(file.lines(), 1):
        if not (found := _SGLANG.match(text) or _VLLM.match(text)):
            continue
        with faults:
            file.checked(text, line)
            try:
                record = _sglang(text, found) if found.re is _SGLANG else _vllm(found)
            except (ValueError, SyntaxError, RecursionError) as error:
                cause = f"not a whole request: {first_line(error)}"
                raise RdkError(f"{file.name}, line {line}: {cause}") from error
            if "prompt" in record:
                asked[found["id"]] = line, record
            else:
                yield (
                    line,
                    record | (asked.pop(found["id"], (0, {}))[1] if found.re is _VLLM else {}),
                )
        if len(asked) > _IN_FLIGHT:
            yield asked.pop(next(iter(asked)))
    yield from asked.values()


def _vllm(found: re.Match[str]) -> dict[str, Any]:
    text = ast.literal_eval(found["text"]) or ""
    if found["side"] == "prompt":
        return {"prompt": text}
    ids = json.loads(found["ids"] or "null")
    # Its own note of the calls, which the ids spell as the model wrote them.
    text = text.partition("[tool_calls: ")[0] if ids else text
    return {"outputs": [{"text": text, "token_ids": ids}]}


def _sglang(line: str, found: re.Match[str]) -> Any:
    if found["json"]:
        return json.loads(line[found.start("json") :])
    prompt = _PROMPT.search(line, found.end())
    if not (out := _OUT.search(line, prompt.end() if prompt else 0)):
        raise ValueError("it has no out=")
    text, ids = (ast.literal_eval(prompt[n] or "None") if prompt else None for n in (1, 3))
    answer: dict[str, Any] = {"output_ids": ["..."] if out[4] else json.loads(out[3] or "null")}
    if out[1]:
        answer["text"] = "." * (2 * _CUT_AT + 3) if out[2] else ast.literal_eval(out[1])
    return {"event": "request.finished", "obj": {"text": text, "input_ids": ids}, "out": answer}


def finished_request(record: Fields) -> bool:
    """Whether to read this event of SGLang's. Refuses an answer that was not logged whole."""
    if not isinstance(out := record.left.get("out"), dict):
        record.left.clear()  # its finish repeats it
        return False
    text, ids = out.get("text"), out.get("output_ids")
    if isinstance(text, str) and len(text) == 2 * _CUT_AT + 3 and text[_CUT_AT:].startswith("..."):
        text = None
    if isinstance(ids, list) and "..." in ids:
        ids = None
    if text is None and ids is None:
        raise record.visit.error(f"the answer was not logged whole: {_WHOLE}")
    record.left["out"] = out | {"text": text, "output_ids": ids}
    return True
