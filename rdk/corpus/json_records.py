"""JSON and JSONL, one record at a time."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal

import ijson

from rdk.corpus.faults import MAX_RECORD, Faults, Unskippable, too_long
from rdk.corpus.text import TextFile, lines_of
from rdk.errors import RdkError, first_line

MAX_DEPTH = 100

# How a file opens if its records are not its lines, by how deep they lie in it.
_OPENINGS = {
    # In a wrapper, after any labels such as a version. A short one is read whole, as a record.
    2: r'\s*\{(\s*"(?!text|content|prompt)\w+"\s*:\s*[^\s,\[{]+,)*'
    r'\s*"(?:data|records|rows|items|examples|train)"\s*:\s*\[\s*[{"]'
    r'(?!\s*"(role|from)")(?!.*\}[ \t]*\n\s*\{"\w)(?=[\s\S]{32768})',
    # An array that opens with a number, or is a whole line of several, is itself a record.
    1: r"\s*\[(?!\s*-?\d)(?!.*\][ \t]*\n\s*[\[{])",
    0: r"\s*[\[{](.*[,\[{])?[ \t]*\n(?![\[{])",  # indented
}
# What ijson refuses and real files have: NaN, half a character, a last comma, and DOS's end mark.
_MENDS = {
    r'(":(?<!\\":) ?)(?:NaN|-?Infinity)(?=[,}\n])': r"\1null",
    r"\\u(?<!\\\\u)(?i:d[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f]..)": r"\\ufffd",
    r",(?=\s*\][\s}]*\Z)": "",
    r"\x1a": "",
}
_decode = json.JSONDecoder().raw_decode  # unlike `json.loads`, it allows more on the line


def json_records(file: TextFile, faults: Faults) -> Iterator[tuple[int, object]]:
    outer = next((n for n, opening in _OPENINGS.items() if re.match(opening, file.start)), None)
    if outer is not None:
        yield from _streamed(file, outer)
        return
    line = 0
    for text in file.lines():
        line += 1  # noqa: SIM113 (`enumerate` would keep the line alive beside its record)
        with faults:
            while text := text.lstrip(" \t\n\ufeff\x1a"):
                try:
                    record, end = _decode(file.checked(text, line))
                except json.JSONDecodeError as e:
                    raise RdkError(f"{file.name}, line {line}: not valid JSON: {e.msg}") from e
                except RecursionError as error:
                    raise _too_deep(file, line) from error
                if text.count("[") + text.count("{") > MAX_DEPTH and _depth(record) > MAX_DEPTH:
                    raise _too_deep(file, line)
                text = text[end:]
                yield line, record


def _streamed(file: TextFile, outer: int) -> Iterator[tuple[int, object]]:
    """No fault can be skipped here: there is no telling where the next record begins."""
    line = size = depth = 0
    closed, first = False, 0

    def feed() -> Iterator[bytes]:
        nonlocal line, size
        for start, piece in file.pieces(r".*[,\n](?=\s*[^\s\]])"):
            for flaw, mended in _MENDS.items():
                piece = re.sub(flaw, mended, piece)
            for line, text in enumerate(lines_of(piece), start):
                if (size := size + len(text)) > MAX_RECORD:
                    raise too_long(f"{file.name}, line {first}")
                yield file.checked(text, line).encode()

    try:
        for event, value in ijson.basic_parse(ijson.from_iter(feed()), multiple_values=True):
            step = event.startswith("start") - event.startswith("end")
            if closed and (event == "start_array" or depth == 0 or " " in str(value)):
                raise RdkError(f"{file.name}, line {line}: more follows the array of records")
            if depth == outer and not closed:
                builder, first, size, closed = ijson.ObjectBuilder(), line, 0, step < 0
            if (depth := depth + step) > outer + MAX_DEPTH:
                raise _too_deep(file, line)
            if min(depth, depth - step) >= outer and not closed:
                builder.event(event, float(value) if isinstance(value, Decimal) else value)
                if depth == outer:
                    yield first, builder.value
    except (ijson.JSONError, UnicodeError) as error:
        cause = "the array is never closed" if "premature EOF" in str(error) else first_line(error)
        raise RdkError(f"{file.name}, line {line}: not valid JSON: {cause}") from error


def _depth(value: object) -> int:
    level, depth = [value], 0
    while level := [item for item in level if isinstance(item, list | dict)]:
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth


def _too_deep(file: TextFile, line: int) -> Unskippable:
    where = f"{file.name}, line {line}"
    return Unskippable(f"{where}: a record is nested over the limit of {MAX_DEPTH} levels")
