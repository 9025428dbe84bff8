"""From a SOURCE, which names a file or a dataset, to a stream of documents."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import TextIO

from rdk.corpus.documents import Document, to_document
from rdk.corpus.text import PIECE, open_text, pieces
from rdk.errors import RdkError, first_line

_JSON = {".jsonl", ".ndjson", ".json"}
_TEXT = {".txt", ".text", ".md"}
_UNREAD = {".csv", ".tsv", ".parquet", ".arrow", ".zst", ".zip", ".xlsx", ".pdf", ".docx"}
_DATASET = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?::([^:]*)(?::([^:]+))?)?")


def open_sources(sources: Sequence[str]) -> list[Iterator[Document]]:
    """A stream for each source. Reads each one's first document now, to fail before long work."""
    streams: list[Iterator[Document]] = []
    for source in sources:
        documents = read_documents(source)
        if (first := next(documents, None)) is None:
            raise RdkError(f"{source} holds no text")
        streams.append(chain([first], documents))
    return streams


def read_documents(source: str, *, lines: bool = False) -> Iterator[Document]:
    """A plain text file is one running text, or with `lines` a document for each line."""
    path = Path(source)
    if path.exists() and not path.is_dir():
        return _read_file(path, lines)
    folder, *choice = source.split(":", 2)
    if Path(folder).is_dir():
        return _read_dataset(source, folder, *choice)
    match = _DATASET.fullmatch(source)
    if match is None or _suffix(path) in _JSON | _TEXT | _UNREAD:
        raise RdkError(f"{source} does not exist")
    return _read_dataset(source, match[1], match[2], match[3])


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path, lines: bool) -> Iterator[Document]:
    suffix = _suffix(path)
    if suffix in _UNREAD:
        raise RdkError(f"{path}: {suffix} files are not supported: convert it to text or JSONL")
    with open_text(path) as file:
        start = file.read(PIECE)
        if suffix in _JSON or (suffix not in _TEXT and _starts_as_jsonl(start)):
            for line, record in _json_records(start, file, path):
                yield to_document(record, f"{path}, line {line}", path.name)
        elif lines:
            for line, text in _numbered_lines(start, file):
                yield Document(text.strip(), f"{path}, line {line}", path.name)
        elif start.strip() or len(start) == PIECE:
            for index, (piece, following) in enumerate(pairwise(chain(pieces(file, start), [""]))):
                yield Document(piece, str(path), path.name, index == 0, not following)


def _starts_as_jsonl(start: str) -> bool:
    try:
        return isinstance(json.loads(start.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def _numbered_lines(start: str, file: TextIO) -> Iterator[tuple[int, str]]:
    lines = chain(io.StringIO(start + file.readline()), file)
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _json_records(start: str, file: TextIO, path: Path) -> Iterator[tuple[int, object]]:
    """Values one after another, however they are laid out in lines, or the items of one array."""
    decoder = json.JSONDecoder()
    in_array = start.lstrip().startswith("[")
    between = re.compile(r"[\s,\]]*" if in_array else r"[\s\ufeff]*")
    text, at, line = start, start.index("[") + 1 if in_array else 0, 1
    counted = 0  # `line` is the number of the line at this offset
    while True:
        at = between.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", counted, at)
        counted = at
        try:
            record, at = decoder.raw_decode(text, at)
        except RecursionError as error:
            raise RdkError(f"{path}, line {line}: nested too deeply") from error
        except json.JSONDecodeError as error:
            # No JSON token spans lines, so only a fault on the last line can be a record cut off.
            more = "" if "\n" in text[error.pos :] else file.read(max(PIECE, len(text) - at))
            if more:
                text, at, counted = text[at:] + more, 0, 0
            elif at == len(text):
                return
            else:
                raise RdkError(f"{path}, line {line}: not valid JSON: {error.msg}") from error
        else:
            yield line, record


def _read_dataset(
    source: str, name: str, config: str | None = None, split: str | None = None
) -> Iterator[Document]:
    try:
        import datasets  # slow to import, and files do not need it

        rows = datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
        for index, row in enumerate(rows, 1):
            yield to_document(row, f"{source}, row {index}", name)
    except RdkError:
        raise
    except Exception as error:  # datasets passes on the errors of every library beneath it
        raise RdkError(
            f"{source} is not a file, and cannot be read as a dataset NAME[:CONFIG[:SPLIT]]: "
            f"{first_line(error)}"
        ) from error
