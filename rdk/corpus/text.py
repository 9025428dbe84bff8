"""Opening text however it was saved, and reading it in pieces of bounded size."""

import codecs
import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TextIO

from rdk.corpus.faults import Unskippable
from rdk.errors import RdkError, RdkWarning, first_line

PIECE = 1 << 16  # characters
MAX_RECORD = 1 << 25  # characters: some 8 million tokens

# Before a lone space between two words, or between a word and a line break: no tokenizer merges
# across either, so the pieces give the same tokens as the whole. The others are last resorts.
_CUTS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (r".*\w(?= \w)", r".*\w(?=\n)", r".*\S\n(?=\S)", r".*\S(?=\s)")
]
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")  # how `open_text` hands on bytes that are not UTF-8
# Real UTF-8 beside such bytes, long runs of them, or bytes that Western text does not use.
_NOT_WESTERN = re.compile(
    "[^\0-\x7f\udc80-\udcfd]|[\udc80-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]"
)


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a file that was cut short for a whole one."""

    def __init__(self, raw: BinaryIO) -> None:
        import zstandard

        self._raw, self._ready, self._damaged = raw, memoryview(b""), zstandard.ZstdError
        self._new_frame = zstandard.ZstdDecompressor().decompressobj
        self._frame = self._new_frame()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            # A byte can unpack to 32 KiB, so small steps bound the memory.
            data = (self._frame.unused_data if self._frame.eof else b"") or self._raw.read(1024)
            if not data:
                if self._frame.eof:
                    return 0
                raise EOFError("it ends in the middle of a frame")
            if self._frame.eof:
                self._frame = self._new_frame()
            try:
                self._ready = memoryview(self._frame.decompress(data))
            except self._damaged as error:
                raise EOFError(error) from error
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size


@contextmanager
def open_text(raw: Any, name: str) -> Iterator[TextIO]:
    """UTF-8, -16 or -32, plain, gzip or zstd, with every line ending read as a newline.

    `raw` is a buffered binary file. Pass what is read through `mend`.
    """
    try:
        if raw.peek(4).startswith(b"\x1f\x8b"):
            raw = gzip.GzipFile(fileobj=raw)
        elif raw.peek(4).startswith(b"\x28\xb5\x2f\xfd"):
            raw = io.BufferedReader(_Zstd(raw))
        encoding = _encoding(raw.peek(512)[:512], name)
        yield io.TextIOWrapper(raw, encoding, "surrogateescape" if "8" in encoding else "strict")
    except UnicodeError as error:
        raise RdkError(f"{name} is damaged: {first_line(error)}") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise RdkError(f"{name} is a damaged compressed file: {first_line(error)}") from error


def _encoding(head: bytes, name: str) -> str:
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    # A stray NUL is not enough: binary files have more, or other control bytes too.
    stray = head.count(0) <= 1 + len(head) // 64 and not re.search(b"[\1-\6]", head)
    if 0 not in head or stray:
        return "utf-8-sig"
    for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        # Without a mark: most high bytes are those of a few neighbouring alphabets.
        if sum(byte < 9 for byte in high_bytes) > 0.8 * len(high_bytes) and any(head):
            return encoding
    raise RdkError(f"{name} is a binary file, not text")


def is_clean(text: str) -> bool:
    return text.isascii() or not _UNDECODED.search(text)


def mend(text: str, name: str, line: int) -> str:
    """Read stray bytes as Windows-1252, which spreadsheets save, where that is plausible."""
    if is_clean(text):
        return text
    if _NOT_WESTERN.search(text):
        raise RdkError(f"{name}, line {line}: not valid UTF-8: save the file as UTF-8")
    warnings.warn(f"{name} is not UTF-8: reading it as Windows-1252", RdkWarning, stacklevel=1)
    return text.encode("ascii", "surrogateescape").decode("cp1252")


def too_long(name: str, line: int) -> Unskippable:
    return Unskippable(
        f"{name}, line {line}: a record is over the limit of {MAX_RECORD:,} characters"
    )


def lines(start: str, file: TextIO, name: str) -> Iterator[str]:
    """The lines of `start` and then of the rest of the file."""
    head, number = io.StringIO(start + file.readline(MAX_RECORD + 1)), 0
    while line := head.readline() or file.readline(MAX_RECORD + 1):
        number += 1
        if len(line) > MAX_RECORD:
            raise too_long(name, number)
        yield line


def pieces(start: str, file: TextIO, name: str) -> Iterator[tuple[int, str]]:
    """`start` and then the rest of the file, each piece with the line that it begins on."""
    held, line = [start], 1
    while block := file.read(PIECE):
        cut = next((found.end() for pattern in _CUTS if (found := pattern.match(block))), 0)
        if cut:
            piece, held = "".join([*held, block[:cut]]), []
            yield line, piece
            line += piece.count("\n")
        held.append(block[cut:])
        if len(held) * PIECE > MAX_RECORD + PIECE:
            raise too_long(name, line)
    yield line, "".join(held)
