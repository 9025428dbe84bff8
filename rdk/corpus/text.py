"""Opening a text file however it was saved, and reading it in pieces of bounded size."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rdk.errors import RdkError, first_line

PIECE = 1 << 16  # characters

# Before a lone space between two words, or between a word and a line break: no tokenizer merges
# across either, so the pieces give the same tokens as the whole.
_CUTS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\w(?= \w)", r".*\w(?=\n)", r".*\n")]
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, -16 or -32, gzipped or not, with every kind of line ending read as a newline."""
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            yield io.TextIOWrapper(stream, encoding=_encoding(stream.peek(512)[:512], path))
    except UnicodeError as error:
        raise RdkError(f"{path} is not UTF-8 or UTF-16 text: save it as UTF-8") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise RdkError(f"{path} is a damaged gzip file: {first_line(error)}") from error


def _encoding(head: bytes, path: Path) -> str:
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    if 0 not in head:
        return "utf-8-sig"
    for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if high_bytes.count(0) > 0.8 * len(high_bytes):
            return encoding
    raise RdkError(f"{path} is a binary file, not text")


def pieces(file: TextIO, start: str = "") -> Iterator[str]:
    """`start` and then the rest of the file."""
    rest = start
    while block := file.read(PIECE):
        rest += block
        if len(rest) > PIECE:
            cut = next((m.end() for pattern in _CUTS if (m := pattern.match(rest))), len(rest))
            yield rest[:cut]
            rest = rest[cut:]
    if rest:
        yield rest
