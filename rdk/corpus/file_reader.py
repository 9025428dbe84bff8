"""From one file, in any format, to documents."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from rdk.corpus.documents import Document
from rdk.corpus.faults import Faults
from rdk.corpus.fields import field_name
from rdk.corpus.findings import Findings, Use
from rdk.corpus.json_records import json_records
from rdk.corpus.layouts import KNOWN_FIELDS
from rdk.corpus.messages import gathered
from rdk.corpus.records import RecordReader, Rules
from rdk.corpus.server_logs import is_server_log, log_records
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
    rules: Rules = field(default_factory=Rules)
    faults: Faults = field(default_factory=Faults)
    encoding: str | None = None
    findings: Findings = field(default_factory=lambda: Findings(""))

    def read(self, path: Path) -> Iterator[Document]:
        suffix = suffix_of(path)
        if suffix in _UNREAD:
            raise RdkError(
                f"{path}: {suffix} files are not supported: use text, JSON, CSV or Parquet"
            )
        with path.open("rb") as raw:
            if FORMATS.get(suffix) == "parquet" or raw.peek(5).startswith(b"PAR1\x15"):
                yield from self.documents(parquet_records(path), str(path), "row")
            else:
                yield from self.read_stream(raw, str(path), FORMATS.get(suffix))

    def read_stream(self, raw: Any, name: str, kind: str | None = None) -> Iterator[Document]:
        """`kind` is a value of `FORMATS`. Without it, the first line decides."""
        file = TextFile(raw, name, self.encoding)
        column, renamed = self.rules.column, self.rules.names.renamed
        known = {*KNOWN_FIELDS, *renamed}
        if column is not None:
            known = {field_name(column), field_name(column.partition(".")[0])}
        header = find_header(file.start, known)
        if kind != "csv" and is_server_log(file.start):
            self.findings.set_aside["the log's other lines"] = None
            return self.documents(log_records(file, self.faults), name, "line")
        if kind == "json" or (not kind and _JSON.match(file.start)):
            return self.documents(json_records(file, self.faults), name, "line")
        if kind == "csv" or (not kind and header.leads):
            if header.titled:
                self.findings.set_aside[f"the title above line {header.end}"] = None
            return self.documents(csv_records(file, header, self.faults), name, "line")
        return self._text(file, Path(name).name)

    def documents(
        self, records: Iterable[tuple[int, object]], name: str, unit: str, category: str = ""
    ) -> Iterator[Document]:
        """`records` are those of one file or dataset, each with the number of its `unit`."""
        reader = RecordReader(self.rules, self.findings, self.faults, name)
        category = category or Path(name).name
        if self.rules.column is None:
            records = gathered(records, 1 if self.rules.as_prompts else 64)
        for number, record in records:
            yield from reader.read(record, f"{name}, {unit} {number}", category)

    def _text(self, file: TextFile, category: str) -> Iterator[Document]:
        self.findings.layouts["plain text"] = None
        self.findings.counted[Use.LINES if self.rules.as_prompts else Use.TEXT] += 1
        if self.rules.as_prompts:
            for number, line in enumerate(file.lines(), 1):
                if text := self._valid(file, line, number).strip():
                    where = f"{file.name}, line {number}"
                    yield Document(text, where, category, options=self.rules.options)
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
