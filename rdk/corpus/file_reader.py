"""From one file, in any format, to documents."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from rdk.corpus.documents import KNOWN_FIELDS, Document, field_name, to_document
from rdk.corpus.faults import Faults
from rdk.corpus.json_records import json_records
from rdk.corpus.tables import csv_records, find_header, parquet_records
from rdk.corpus.text import PIECE, TextFile, lines_of
from rdk.errors import RdkError

FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst", ".raw"], "text"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
_UNREAD = {".arrow", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".xlsx", ".xls", ".pdf", ".docx"}
_JSON = re.compile(r'\s*((\[\s*)*\{\s*"[^"\n]*"\s*:|\[([-\d, \[\]]*|".*")\][ \t]*(\n|$))')
# Before a lone space between two words, or between a word and a line break: no tokenizer merges
# across either, so the pieces give the same tokens as the whole. The others are last resorts.
_CUTS = (r".*\w(?= \w)", r".*\w(?=\n)", r".*\S\n(?=\S)", r".*\S(?=\s)")


def suffix_of(path: Path) -> str:
    """In lower case, and from under that of any compression."""
    return Path(re.sub(r"\.(gz|gzip|zst|zstd)$", "", path.name.lower())).suffix


@dataclass(frozen=True)
class FileReader:
    column: str | None = None
    by_line: bool = False  # whether each line of plain text is a document, as a prompt is
    faults: Faults = field(default_factory=Faults)
    encoding: str | None = None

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
        file = TextFile(raw, name, self.encoding)
        known = KNOWN_FIELDS if self.column is None else {field_name(self.column)}
        header, category = find_header(file.start, known), Path(name).name
        if kind == "json" or (not kind and _JSON.match(file.start)):
            return self.documents(json_records(file, self.faults), f"{name}, line", category)
        if kind == "csv" or (not kind and header.leads):
            return self.documents(csv_records(file, header, self.faults), f"{name}, line", category)
        return self._text(file, category)

    def documents(
        self, records: Iterable[tuple[int, object]], place: str, category: str
    ) -> Iterator[Document]:
        for number, record in records:
            with self.faults:
                document = to_document(record, f"{place} {number}", category, self.column)
                if document.content:
                    yield document

    def _text(self, file: TextFile, category: str) -> Iterator[Document]:
        if self.by_line:
            for number, line in enumerate(file.lines(), 1):
                if text := self._valid(file, line, number).strip():
                    yield Document(text, f"{file.name}, line {number}", category)
        elif file.start.strip() or len(file.start) >= PIECE - 1:
            texts = (self._valid(file, piece, line) for line, piece in file.pieces(*_CUTS))
            for index, (piece, following) in enumerate(pairwise(chain(texts, [None]))):
                yield Document(piece or "", file.name, category, index == 0, following is None)

    def _valid(self, file: TextFile, text: str, first: int) -> str:
        """Without any lines that have bad bytes."""
        with suppress(RdkError):
            return file.checked(text, first)
        kept = []
        for number, line in enumerate(lines_of(text), first):
            with self.faults:
                kept.append(file.checked(line, number))
        return "".join(kept)
