"""JSON and JSONL, one record at a time."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from rdk.corpus.faults import Faults
from rdk.corpus.text import MAX_RECORD, PIECE, is_clean, mend, too_long
from rdk.errors import RdkError

MAX_DEPTH = 100

# An array of records. One that opens with a number, or is a whole line of several, is a record.
_ARRAY = re.compile(r"\s*\[(?!\s*-?\d)(?!.*\][ \t]*\n\s*[\[{])")
_WRAPPER = re.compile(r'\s*\{\s*"(?:data|records|rows|items|examples|train)"\s*:\s*\[(?=\s*[{"])')
_BETWEEN_LINES = re.compile(r"[\s\ufeff\x1a]*")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_decode = json.JSONDecoder().raw_decode


def json_records(
    start: str, file: TextIO, name: str, faults: Faults
) -> Iterator[tuple[int, object]]:
    """Values one after another, however they are laid out in lines, or the items of one array."""
    opening = _WRAPPER.match(start) or _ARRAY.match(start)
    between = _BETWEEN_ITEMS if opening else _BETWEEN_LINES
    text, at = start, opening.end() if opening else 0
    line, counted, gap = 1, 0, 0  # `line` is the number of the line at the offset `counted`
    while True:
        gap -= at
        at = between.match(text, at).end()  # type: ignore[union-attr]
        gap += at
        line += text.count("\n", counted, at)
        counted = at
        if opening and text.startswith("]", at):
            if (text[at + 1 :] + file.read(PIECE)).strip(" \t\n}\x1a"):
                raise RdkError(f"{name}, line {line}: more follows the array of records")
            return
        try:
            record, end = _decode(text, at)
        except RecursionError as error:
            raise _too_deep(name, line) from error
        except ValueError as error:
            if len(text) - at + gap > MAX_RECORD:
                raise too_long(name, line) from error
            # No JSON token spans lines, so only a fault on the last line can be a record cut off.
            cut_off = text.find("\n", getattr(error, "pos", at)) < 0
            if more := cut_off and file.read(min(max(PIECE, len(text) - at), MAX_RECORD // 4)):
                text, at, counted = text[at:] + more, 0, 0
                continue
            if at == len(text) and not opening:
                return
            cause = "the array is never closed" if at == len(text) else getattr(error, "msg", error)
            fault = RdkError(f"{name}, line {line}: not valid JSON: {cause}")
            if opening:  # there is no telling where the next item begins
                raise fault from error
            faults.report(fault)
            at = text.find("\n", at) + 1 or len(text)
            continue

        source, at, gap = text[at:end], end, 0
        if len(source) > MAX_RECORD:
            raise too_long(name, line)
        if source.count("[") + source.count("{") > MAX_DEPTH and _depth(record) > MAX_DEPTH:
            raise _too_deep(name, line)
        try:
            record = record if is_clean(source) else json.loads(mend(source, name, line))
        except RdkError as error:
            faults.report(error)
        else:
            yield line, record


def _depth(value: object) -> int:
    level, depth = [value], 0
    while level := [item for item in level if isinstance(item, list | dict)]:
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth


def _too_deep(name: str, line: int) -> RdkError:
    return RdkError(f"{name}, line {line}: a record is nested over the limit of {MAX_DEPTH} levels")
