"""From a SOURCE, which names files, a dataset or standard input, to a stream of documents."""

import glob
import io
import math
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from rdk.corpus.documents import Document
from rdk.corpus.faults import Faults
from rdk.corpus.fields import Names, field_name
from rdk.corpus.file_reader import FORMATS, FileReader, suffix_of
from rdk.corpus.findings import Findings, tell
from rdk.corpus.records import Rules
from rdk.errors import RdkError, RdkWarning, first_line
from rdk.files import StrPath

STDIN = "-"

_DATASET = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?::([^:]*)(?::([^:]+))?)?")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e|dataset_infos?)(\..*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Corpus:
    """Sources, and how to read them. docs/data.md has the forms."""

    sources: Sequence[StrPath]
    weights: Sequence[float] = ()  # one a source: how many times each of its tokens counts
    column: str | None = None  # the field with the text, where that is ambiguous
    skip_bad: bool = False  # skip and count bad records, rather than stop at the first
    all_turns: bool = False  # of a conversation, count more than what the assistant says
    encoding: str | None = None  # of text files, in place of a guess
    # Options of the chat template, such as {"enable_thinking": False}.
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    ignore: Sequence[str] = ()  # fields, dotted paths, types of part and roles to leave out
    rename: Mapping[str, str] = field(default_factory=dict)  # any of those, to a name RDK knows

    def __post_init__(self) -> None:
        sources = [self.sources] if isinstance(self.sources, str | os.PathLike) else self.sources
        object.__setattr__(self, "sources", [os.fspath(source) for source in sources])
        if isinstance(self.ignore, str):
            object.__setattr__(self, "ignore", [self.ignore])
        if self.weights and len(self.weights) != len(self.sources):
            raise RdkError(
                f"{len(self.weights)} weights for {len(self.sources)} sources: give one each"
            )
        if not all(0 < weight < math.inf for weight in self.weights):
            raise RdkError(f"weights must be positive, not {', '.join(map(str, self.weights))}")
        if self.sources.count(STDIN) > 1:
            raise RdkError("standard input can be only one of the sources")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError) as error:
            raise RdkError(f"unknown encoding {self.encoding!r}: try cp1250 or gbk") from error


Data = Corpus | StrPath | Sequence[StrPath]


def as_corpus(data: Data) -> Corpus:
    return data if isinstance(data, Corpus) else Corpus(data)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Stream:
    documents: Iterator[Document]
    weight: float


def check_exists(source: str) -> None:
    """Without reading it. Only a name that could be a dataset's must wait to be tried."""
    path = os.path.expanduser(source)
    is_dataset = _DATASET.fullmatch(source) and suffix_of(Path(source)) not in FORMATS
    here = source == STDIN or os.path.exists(path) or os.path.isdir(path.partition(":")[0])
    if not (here or is_dataset or any(map(os.path.isfile, glob.iglob(path, recursive=True)))):
        cause = "matches no file" if glob.has_magic(source) else "does not exist"
        raise RdkError(f"{source} {cause}")


class Reader:
    """Reads a corpus. Each source's first document is read at once, to fail before long work."""

    def __init__(self, corpus: Corpus, *, by_line: bool = False, ranks: int = 1) -> None:
        if ranks > 1 and STDIN in corpus.sources:
            raise RdkError("ranks cannot share standard input: save it to a file")
        self.corpus = corpus
        self.names = [str(source) for source in corpus.sources]
        self.faults = Faults(corpus.skip_bad)
        renamed = {field_name(old): field_name(new) for old, new in corpus.rename.items()}
        names = Names({field_name(name) for name in corpus.ignore}, renamed)
        options = corpus.chat_template_kwargs
        self._rules = Rules(corpus.column, names, by_line, corpus.all_turns, options)
        self._findings: list[Findings] = []
        self._unread: list[Stream] | None = self._open()

    def streams(self) -> list[Stream]:
        """A stream for each source, from its start."""
        streams, self._unread = self._unread, None
        if streams is not None:
            return streams
        if STDIN in self.names:
            raise RdkError(
                "standard input differs from the interrupted run's: run the command again"
            )
        self.faults.count, self.faults.first = 0, ""
        return self._open()

    def report(self) -> None:
        """Once the reading is over: log the layouts in one line, and warn of what was left out."""
        tell(self._findings)
        self.faults.warn()

    def _open(self) -> list[Stream]:
        self._findings = []
        return list(map(self._stream, self.names, self.corpus.weights or repeat(1)))

    def _stream(self, name: str, weight: float) -> Stream:
        self._findings.append(found := Findings("standard input" if name == STDIN else name))
        documents = _read(name, FileReader(self._rules, self.faults, self.corpus.encoding, found))
        if (first := next(documents, None)) is None:
            why = [f"every record is bad, as {self.faults.first}"] * bool(self.faults.count)
            why += found.warnings() or [f"it has only {what}" for what in found.set_aside]
            raise RdkError(": ".join([f"{found.name} holds no text", *why[:1]]))
        return Stream(chain([first], documents), weight)


def _read(source: str, files: FileReader) -> Iterator[Document]:
    if source == STDIN:
        stdin: Any = sys.stdin.buffer
        return files.read_stream(io.BufferedReader(stdin, 1 << 16), "standard input")
    path = Path(os.path.expanduser(source))
    if path.is_dir() and not _is_saved_dataset(path):
        return chain.from_iterable(map(files.read, _files_in(path)))
    if path.exists() and not path.is_dir():
        return files.read(path)
    folder, *choice = [str(path)] if path.is_dir() else str(path).split(":", 2)
    if Path(folder).is_dir():
        return _read_dataset(source, files, folder, *choice)
    if matches := sorted(filter(os.path.isfile, glob.glob(str(path), recursive=True))):
        return chain.from_iterable(files.read(Path(match)) for match in matches)
    check_exists(source)
    return _read_dataset(source, files, *source.split(":", 2))


def _read_dataset(
    source: str, files: FileReader, name: str, config: str | None = None, split: str | None = None
) -> Iterator[Document]:
    try:
        rows = _dataset_rows(name, config, split)
        yield from files.documents(enumerate(rows, 1), source, "row", Path(name).name)
    except (RdkError, RdkWarning):
        raise
    except Exception as error:  # datasets passes on the errors of every library beneath it
        raise RdkError(
            f"{source} is not a file, and cannot be read as a dataset NAME[:CONFIG[:SPLIT]]: "
            f"{first_line(error)}"
        ) from error


def _is_saved_dataset(folder: Path) -> bool:
    alone = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return alone or (folder / "dataset_dict.json").is_file()


def _dataset_rows(name: str, config: str | None, split: str | None) -> Any:
    import datasets  # slow to import, and files do not need it

    if not _is_saved_dataset(Path(name)):
        return datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
    saved = datasets.load_from_disk(name).with_format(None)  # it may have been saved as tensors
    if not isinstance(saved, dict):
        return saved
    split = split or config or (next(iter(saved)) if len(saved) == 1 else "train")
    if split not in saved:
        raise RdkError(f"{name} has the splits {', '.join(saved)}: name one as {name}::SPLIT")
    return saved[split]


def _files_in(folder: Path) -> list[Path]:
    """The files of a known format, or where there are none, as in a source tree, all of them."""
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
    ]
    data = [path for path in files if not _ABOUT_THE_DATA.fullmatch(path.name)] or files
    chosen = [path for path in data if suffix_of(path) in FORMATS] or data
    if others := sorted(set(data) - set(chosen)):
        warnings.warn(
            f"{folder}: left out {len(others):,} files of no known format, such as "
            f"{others[0].name}; a pattern such as '{folder}/**/*{others[0].suffix}' reads them",
            RdkWarning,
            stacklevel=2,
        )
    return chosen
