"""From one file, in any format, to documents."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, TextIO

from rdk.corpus.documents import KNOWN_FIELDS, Document, field_name, to_document
from rdk.corpus.faults import Faults
from rdk.corpus.json_records import json_records
from rdk.corpus.tables import csv_records, parquet_records
from rdk.corpus.text import PIECE, is_clean, lines, mend, open_text, pieces
from rdk.errors import RdkError

FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst", ".raw"], "text"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
_UNREAD = {".arrow", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".xlsx", ".xls", ".pdf", ".docx"}


def suffix_of(path: Path) -> str:
    """In lower case, and from under that of any compression."""
    return Path(re.sub(r"\.(gz|gzip|zst|zstd)$", "", path.name.lower())).suffix


@dataclass(frozen=True)
class FileReader:
    column: str | None = None
    by_line: bool = False  # whether each line of plain text is a document, as a prompt is
    faults: Faults = field(default_factory=Faults)

    def read(self, path: Path) -> Iterator[Document]:
        suffix = suffix_of(path)
        if suffix in _UNREAD:
            raise RdkError(
                f"{path}: {suffix} files are not supported: use text, JSON, CSV or Parquet"
            )
        with path.open("rb") as raw:
            if FORMATS.get(suffix) == "parquet" or raw.peek(5).startswith(b"PAR1\x15"):
                yield from self.documents(parquet_records(path), f"{path}, row", path.name)
            else:
                yield from self.read_stream(raw, str(path), FORMATS.get(suffix))

    def read_stream(self, raw: Any, name: str, kind: str | None = None) -> Iterator[Document]:
        """`kind` is a value of `FORMATS`. Without it, the first line decides."""
        known = KNOWN_FIELDS if self.column is None else {field_name(self.column)}
        with open_text(raw, name) as file:
            start = file.read(PIECE)
            kind = kind or _guess(start, known)
            if kind == "text":
                yield from self._text(start, file, name)
                return
            if kind == "json":
                records = json_records(start, file, name, self.faults)
            else:
                records = csv_records(start, file, name, self.faults, known)
            yield from self.documents(records, f"{name}, line", Path(name).name)

    def documents(
        self, records: Iterable[tuple[int, object]], place: str, category: str
    ) -> Iterator[Document]:
        for number, record in records:
            try:
                document = to_document(record, f"{place} {number}", category, self.column)
            except RdkError as error:
                self.faults.report(error)
            else:
                if document.content:
                    yield document

    def _text(self, start: str, file: TextIO, name: str) -> Iterator[Document]:
        category = Path(name).name
        if self.by_line:
            for number, line in enumerate(lines(start, file, name), 1):
                if text := self._mended(line, name, number).strip():
                    yield Document(text, f"{name}, line {number}", category)
        elif start.strip() or len(start) == PIECE:
            texts = (self._mended(piece, name, line) for line, piece in pieces(start, file, name))
            for index, (piece, following) in enumerate(pairwise(chain(texts, [None]))):
                yield Document(piece or "", name, category, index == 0, following is None)

    def _mended(self, text: str, name: str, first: int) -> str:
        if is_clean(text):
            return text
        kept = []
        for number, line in enumerate(re.split(r"(?<=\n)", text), first):
            try:
                kept.append(mend(line, name, number))
            except RdkError as error:
                self.faults.report(error)
        return "".join(kept)


def _guess(start: str, known: Iterable[str]) -> str:
    start = start.lstrip()
    if re.match(r'(\[\s*)*\{\s*"[^"\n]*"\s*:', start):
        return "json"
    first = start.partition("\n")[0]
    try:
        if isinstance(json.loads(first), list):
            return "json"
    except (ValueError, RecursionError):
        pass
    cells = [field_name(cell.strip('"')) for cell in re.split(r"[,;\t]", first)]
    is_header = len(cells) > 1 and all(len(cell) < 24 for cell in cells) and set(cells) & set(known)
    return "csv" if is_header else "text"
