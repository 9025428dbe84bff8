"""From the records of one file to documents. Text is either read or reported."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rdk.corpus.documents import Content, Document, masked, texts_of
from rdk.corpus.exchanges import ANSWERS, CHATS, RESPONSES, Exchange, read_exchange
from rdk.corpus.faults import MAX_RECORD, Faults, Unskippable, too_long
from rdk.corpus.fields import Fields, Names, Visit, at_path, field_name, is_ids, json_or_text
from rdk.corpus.findings import Findings, Use
from rdk.corpus.layouts import IDS, KNOWN_FIELDS, LAYOUTS, SGLANG_LOG, WRAPPERS, Layout
from rdk.corpus.messages import is_message, read_message, read_messages
from rdk.corpus.server_logs import finished_request
from rdk.corpus.token_rows import MASKS, read_rows
from rdk.corpus.unread import choices_in, is_label, is_prose, names_a_label, report_unread, texts_in


@dataclass(frozen=True)
class Rules:
    """How the user asked for records to be read."""

    column: str | None = None
    names: Names = field(default_factory=Names)
    as_prompts: bool = False  # whether only the prompts are wanted
    all_turns: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # for the chat template


class RecordReader:
    """The first record chooses the layout, and so the field that holds the text."""

    def __init__(self, rules: Rules, findings: Findings, faults: Faults, file: str) -> None:
        self._rules, self._findings, self._faults, self._file = rules, findings, faults, file
        self._layout: Layout | None = None

    def read(self, record: object, where: str, category: str) -> Iterator[Document]:
        """`category` stands in for a record that names none of its own."""
        if isinstance(record, Mapping):
            own = next((v for k, v in record.items() if field_name(k) == "category"), None)
            category = str("" if own is None else own).strip() or category
        visit = Visit(where, category, self._rules.names)
        with self._faults:
            documents = [document for document in self._chosen(record, visit) if document.content]
            if any(sum(map(len, texts_of(document))) > MAX_RECORD for document in documents):
                raise too_long(where)
            uses = [self._use(document) for document in documents]
            report_unread(visit, documents, uses[0] if uses else None, self._findings)
            self._findings.counted.update(uses)
            yield from documents
        for number, item in enumerate(visit.wrapped, 1):
            yield from self.read(item, f"{where}, item {number}", category)

    def _document(self, visit: Visit, content: Content, **more: Any) -> Document:
        more["options"] = {**more.get("options", {}), **self._rules.options}
        return Document(content, visit.where, visit.category, **more)

    def _chosen(self, record: object, visit: Visit) -> Iterator[Document]:
        column = self._rules.column
        if column is None or not isinstance(record, Mapping):
            yield from self._value(record, "", visit)
            return
        found = at_path(record, column) or at_path(record, re.sub(r"\[(-?\d+)\]", r".\1", column))
        if not found:
            raise visit.error(f"no {column!r} among {choices_in(record)}")
        self._findings.layouts[f"the column {column}"] = None
        key = field_name(column.rpartition(".")[2])
        for value, holder in found:
            if key in IDS and isinstance(holder, Mapping):  # with the masks beside them
                kept = (key, *MASKS, "attention_mask")
                value = {name: item for name, item in holder.items() if field_name(name) in kept}
            yield from self._value(json_or_text(value) if key in CHATS else value, column, visit)

    def _value(self, value: object, path: str, visit: Visit) -> Iterator[Document]:
        if isinstance(value, Mapping):
            yield from self._object(Fields(value, path, visit))
            return
        content: Content
        if isinstance(value, str):
            name, content = "text", value
        elif isinstance(value, list) and is_ids(value):
            name, content = "token ids", tuple(value)
        elif path and isinstance(value, list) and value and _is_a_record(value[0]):
            for item in value:
                yield from self._value(item, path, visit)
            return
        elif isinstance(value, list):
            name, content = "chat messages", read_messages(value, path, "user", visit)
        else:
            raise visit.error(f"expected text, messages or token ids, not {type(value).__name__}")
        if not path:
            self._findings.layouts[name] = None
        yield self._document(visit, content)

    def _object(self, record: Fields) -> Iterator[Document]:
        layout, visit = self._layout_of(record), record.visit
        if layout.holds == "records":
            visit.wrapped = record.take(*WRAPPERS, kind=list)[0]
            if other := record.find(
                [*filter(lambda key: not names_a_label(key), record.left)], list
            ):
                cause = f"more follows the array of records: --ignore {other} leaves that out"
                raise Unskippable(f"{visit.where}: {cause}, and --column {other} reads it")
        elif layout.holds == "text":
            value, path = record.take(*next(iter(layout.needs)), kind=str | list)
            yield from self._value(value, path, visit)
        elif layout.holds == "ids":
            for ids, mask in read_rows(record, str(record.find(next(iter(layout.needs)), list))):
                yield self._document(visit, ids, mask=mask)
        elif layout.holds == "message":
            yield self._document(visit, read_message(record, "assistant"))
        elif layout is SGLANG_LOG and not finished_request(record):
            self._findings.set_aside["events other than request.finished"] = None
        else:
            exchange = read_exchange(record, with_tools=self._rules.as_prompts)
            yield from self._exchanged(exchange, record, layout)

    def _layout_of(self, record: Fields) -> Layout:
        """A file that was joined from several may go on in another named layout."""
        if (first := self._layout) and first.fits(record.left):
            return first
        layout = next((layout for layout in LAYOUTS if layout.fits(record.left)), None)
        if layout is None:
            _refuse_wrong_type(record)
            if first:
                cause = f"this is not {first.name}, as the first record is: it has"
                raise record.visit.error(f"{cause} {choices_in(record.raw)}")
            layout = self._guessed(record)
        if layout.holds != "records":
            if first and not self._findings.mixed:
                change = f"the layout changes from {first.name} to {layout.name}"
                self._findings.mixed = f"{record.visit.where}: {change}"
            self._layout = first or layout
            self._findings.layouts[layout.name] = None
        return layout

    def _guessed(self, record: Fields) -> Layout:
        """The only field that could be text."""
        left, visit = record.left, record.visit
        if null := [
            k for k, v in record.raw.items() if v is None and field_name(k) in KNOWN_FIELDS
        ]:
            raise visit.error(f"{null[0]!r} is null, where the text belongs")
        strings = {key: value for key, value in left.items() if isinstance(value, str)}
        choices = [key for key, value in strings.items() if _could_be_the_text(key, value)]
        inner = (
            text
            for key in left.keys() - strings.keys()
            for _, text in texts_in(key, left[key], "", visit.names)
        )
        if any(map(is_prose, inner)):  # beside which a lone word is a label
            choices = [key for key in choices if is_prose(left[key])]
        choices += (ids := [key for key in ("ids", "tokens") if is_ids(left.get(key))])
        if len(choices) > 1:
            cause = f"the text could be {' or '.join(choices)}: choose with --column"
            raise Unskippable(f"{visit.where}: {cause}")
        if not choices:
            cause = f"no layout fits: choose the text with --column, among {choices_in(record.raw)}"
            raise visit.error(cause)
        if ids:
            return Layout(f"token ids in {ids[0]!r}", {(ids[0],): _is_text}, "ids")
        return Layout(f"text in {choices[0]!r}", {(choices[0],): _is_text}, "text")

    def _exchanged(self, exchange: Exchange, record: Fields, layout: Layout) -> Iterator[Document]:
        prompt, answers = exchange.prompt, exchange.answers
        if self._rules.as_prompts:
            answers = answers[:1]
        elif not answers:
            awaited = any(field_name(key) in (*RESPONSES, "error") for key in record.raw)
            if exchange.failed or (awaited and layout.holds == "log"):
                self._findings.failed[self._file] += 1
                return
        options = exchange.options | ({"tools": exchange.tools} if exchange.tools else {})
        make = partial(
            self._document, record.visit, options=options, is_request=exchange.is_request
        )
        for number, answer in enumerate(answers or [[]]):
            turns = prompt + answer
            if not (self._rules.all_turns or self._rules.as_prompts) and any(map(masked, turns)):
                self._findings.set_aside["answers of weight 0"] = None
            if prompt and all("token_ids" in turn for turn in turns):
                ids = tuple(token for turn in turns for token in turn["token_ids"])
                mask = tuple(t["role"] == "assistant" for t in turns for _ in t["token_ids"])
                yield make(ids, mask=mask if answer else None, shared=number and mask.count(False))
            else:
                yield make(turns, shared=number and len(prompt))

    def _use(self, document: Document) -> Use:
        content, whole = document.content, self._rules.all_turns
        if self._rules.as_prompts:
            return Use.REQUESTS
        if isinstance(content, str):
            return Use.TEXT
        if isinstance(content, tuple):
            return Use.IDS if whole or document.mask is None else Use.ANSWERS
        answered = any(turn["role"] == "assistant" for turn in content)
        return Use.CONVERSATIONS if whole else Use.ANSWERS if answered else Use.PROMPTS


def _is_a_record(value: object) -> bool:
    return isinstance(value, Mapping) and not is_message(value) and "type" not in value


def _is_text(value: object) -> bool:
    return isinstance(value, str | list)


def _could_be_the_text(key: str, value: str) -> bool:
    """A code such as "v2.0" or "req_7" is a label under any name."""
    if names_a_label(key):
        return not is_label(key, value)
    return is_prose(value) or not re.search(r"[\d_]", value)


def _refuse_wrong_type(record: Fields) -> None:
    for key, value in record.left.items():
        if key in KNOWN_FIELDS and key not in ANSWERS:
            inside = f": --column could name {choices_in(record.raw)}" * isinstance(value, Mapping)
            raise record.visit.error(f"{key!r} holds neither text, messages nor token ids{inside}")
