"""Opening text however it was saved, and reading it in pieces of bounded size."""

import codecs
import io
import re
import warnings
from collections import deque
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from rdk.corpus.faults import MAX_RECORD, too_long
from rdk.errors import RdkError, RdkWarning, first_line

PIECE = 1 << 16  # characters

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}
_READ = "utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252"
# Candidates only so that their text is not taken for Western. They are too alike to trust.
_ASKED_FOR = "cp1250 cp1251 cp1253 cp1254 cp1255 cp1256 koi8-r cp874 cp932 cp949 gbk big5"


class TextFile:
    """Plain, gzip or zstd, with every line ending read as a newline. It can be read once."""

    def __init__(self, raw: Any, name: str, encoding: str | None = None) -> None:
        self.name, self._encoding = name, encoding
        self._blocks = self._decoded(raw)
        self.start = next(self._blocks).removeprefix("\ufeff")
        if self.start.count("\0", 0, 512) > 1 + len(self.start[:512]) // 64:
            raise RdkError(f"{name} is a binary file, or else text that needs --encoding")

    def pieces(self, *cuts: str) -> Iterator[tuple[int, str]]:
        """Each with the line that it begins on. One ends where the first cut that matches does."""
        held, line = [self.start], 1
        for block in self._blocks:
            if cut := next((m.end() for c in cuts if (m := re.match(c, block, re.DOTALL))), 0):
                held.append(block[:cut])
                first, line = line, line + sum(part.count("\n") for part in held)
                yield first, _drained(held)
            held.append(block[cut:])
            if len(held) * PIECE > MAX_RECORD + 2 * PIECE:
                raise too_long(f"{self.name}, line {line}")
        yield line, _drained(held)

    def lines(self) -> Iterator[str]:
        """Keeps no hold on a line that it has given, which may be very long."""
        pieces = map(itemgetter(1), self.pieces(r"(?=\s*\S).*\n"))
        for lines in map(deque, map(lines_of, pieces)):
            while lines:
                yield lines.popleft()

    def checked(self, text: str, line: int) -> str:
        """`text`, from that line, unless it had a bad byte: a fault of that one record."""
        if not text.isascii() and re.search("[\udc80-\udcff]", text):
            raise RdkError(
                f"{self.name}, line {line}: not valid {(self._encoding or 'utf-8').upper()}: "
                "if the file is not damaged, name its encoding with --encoding"
            )
        return text

    def _decoded(self, raw: Any) -> Iterator[str]:
        """`PIECE` characters at a time, so that no cut depends on how the file was saved."""
        newlines, text, settled = io.IncrementalNewlineDecoder(None, True), "", self._encoding
        decoder = codecs.getincrementaldecoder(settled or "utf-8")("surrogateescape")
        try:
            if compression := _COMPRESSIONS.get(raw.peek(2)[:2]):
                import pyarrow  # slow to import, and a serving process must do without it

                raw = io.BufferedReader(pyarrow.input_stream(raw, compression))
            for later, block in enumerate(iter(lambda: raw.read(PIECE), b"")):
                # ASCII tells nothing, and a spreadsheet's first accent may come late.
                if not settled and not (later and block.isascii()):
                    encoding = _guess(block + raw.peek(4)[:4], self.name)
                    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
                    if encoding != "cp1252" and (encoding != "utf-8" or not block.isascii()):
                        settled = encoding
                text += newlines.decode(decoder.decode(block))
                if len(text) >= PIECE:
                    yield text[:PIECE]
                    text = text[PIECE:]
            yield text + newlines.decode(decoder.decode(b"", True), True)
        except (UnicodeError, OSError) as error:
            what = "a damaged compressed file" if compression else "damaged"
            raise RdkError(f"{self.name} is {what}: {first_line(error)}") from error


def _drained(parts: list[str]) -> str:
    """So that a long piece is not held twice."""
    text = "".join(parts)
    parts.clear()
    return text


def lines_of(text: str) -> list[str]:
    """`str.splitlines` would also cut at characters that a JSON string may hold."""
    return re.findall(r".*\n|.+", text)


def _guess(sample: bytes, name: str) -> str:
    """Where this is UTF-8 for want of better, the first bad line asks for the encoding."""
    import chardet  # slow to import

    if sample.count(0) < 3:  # a stray control byte misleads it, and English drowns other lines
        sample = re.sub(rb"(?m)^[\t -~]*\r?\n", b"", re.sub(b"[\0\x1a\x1b]", b" ", sample))
    candidates = f"utf-8 {_READ} {_ASKED_FOR}".split()
    guesses = chardet.detect_all(sample, True, include_encodings=candidates, compat_names=False)
    # In a few words, several code pages score alike. Spreadsheets make Western the likeliest.
    odds = {guess["encoding"] or "utf-8": guess["confidence"] for guess in guesses}
    best = max(odds, key=lambda e: 1.5 * odds[e] + 0.06 if e == "cp1252" else odds[e])
    if best in ("utf-16-le", "utf-16-be"):  # it swaps the order in text that has few letters
        return "utf-16-be" if sample[::2].count(0) > sample[1::2].count(0) else "utf-16-le"
    if best != "cp1252":
        return best if best in _READ.split() else "utf-8"
    others = re.sub("[\0-\x7f]", "", sample.decode("utf-8", "replace"))
    if 2 * others.count("\ufffd") <= len(others) or b"\xff" in sample:  # UTF-8, with bad bytes
        return "utf-8"
    message = f"{name} is not UTF-8: reading it as Windows-1252; --encoding names another"
    warnings.warn(message, RdkWarning, stacklevel=1)
    return best
