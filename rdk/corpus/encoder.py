"""From documents to the text that counts, and from that to token ids."""

import json
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from rdk.batching import chunks
from rdk.corpus import long_text
from rdk.corpus.documents import Document, Message, masked
from rdk.corpus.emitted import emitted, shows, skipping_reasoning
from rdk.corpus.faults import Faults
from rdk.corpus.sources import Reader, Stream
from rdk.corpus.template import ChatTemplate, Refusal, spelt_out
from rdk.errors import RdkError, RdkWarning

Text = str | tuple[int, ...]
_BATCH = 1 << 17  # characters of short texts tokenised together
_EXCERPT = 1 << 19  # tokens, past which a span goes on in another excerpt
_CONTEXT = 1024  # ids kept of a prompt: more than the target reads before an answer
_END = 1 << 18  # characters at each end of a long message that a template sees


@dataclass(frozen=True)
class Span:
    """Text or ids to count, with the rendered conversation that they answer, if any."""

    text: Text
    prompt: Text = ""
    opens: bool = False  # whether the tokenizer's special tokens go before it
    closes: bool = False


@dataclass(frozen=True)
class Excerpt:
    """A span, or a stretch of a long one, as tokens."""

    tokens: list[int]
    prompt: Text
    weight: float


class Encoder:
    def __init__(self, tokenizer: Any, vocab_size: int, stop_ids: Collection[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self._stop_ids = stop_ids
        self._templates: dict[str, ChatTemplate] = {}
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # What `encode` puts around a text, such as a beginning-of-sequence token.
        (bare,), whole = self.encode(["a"]), tokenizer.encode("a")
        at = next(i for i in range(len(whole)) if whole[i : i + len(bare)] == bare)
        self.opening: list[int] = whole[:at]
        self.closing: list[int] = whole[at + len(bare) :]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Adds no special tokens, and never truncates or pads."""
        encoded: list[list[int]] = [[] for _ in texts]
        for index, ids in self.stretches(texts):
            encoded[index] += ids
        return encoded

    def stretches(self, texts: Iterable[str]) -> Iterator[tuple[int, list[int]]]:
        """The same in bounded memory: each text's index and ids, a long text's in several parts."""
        backend = self._backend
        if backend is None:
            yield from enumerate(self.tokenizer.encode(t, add_special_tokens=False) for t in texts)
            return
        for is_long, group in groupby(enumerate(texts), lambda pair: long_text.is_long(pair[1])):
            for batch in chunks(group, lambda pair: len(pair[1]) + 16, 1 if is_long else _BATCH):
                backend.no_truncation()
                backend.no_padding()
                indices, whole = [i for i, _ in batch], [_whole(text) for _, text in batch]
                if is_long:
                    yield from (
                        (indices[0], ids) for ids in long_text.encode_in_windows(backend, *whole)
                    )
                else:
                    encoded = backend.encode_batch_fast(whole, add_special_tokens=False)
                    yield from zip(indices, (encoding.ids for encoding in encoded), strict=True)

    def prompt(self, document: Document, *, reasoning: bool = True) -> list[int]:
        """The document up to its first answer, as the model would be asked it.

        Without `reasoning`, a thinking model finds its reasoning closed, and answers at once.
        """
        content = document.content
        if isinstance(content, tuple) and document.mask:
            content = content[: (*document.mask, True).index(True) or None]
        elif isinstance(content, list):
            roles = [message["role"] for message in content]
            content = content[: [*roles, "user"].index("user") + 1]
        return self.request(replace(document, content=content), reasoning=reasoning)

    def request(self, document: Document, *, reasoning: bool = True) -> list[int]:
        """All of the document, as the model would be asked to answer it."""
        content = document.content
        if isinstance(content, tuple):
            return list(self._checked(content, document))
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if not any(message["role"] == "user" for message in messages):
            raise RdkError(f"{document.where}: a prompt needs a user message")
        template = self._template(document)
        template = template if reasoning else template.unthinking
        try:
            text = self._asking(messages, template, document)
        except Refusal as error:
            raise RdkError(f"{document.where}: {error}") from error
        if isinstance(text, tuple):
            return list(text)
        return self.encode([text if reasoning else skipping_reasoning(template, text)])[0]

    def prompts(
        self, documents: Iterable[Document], reader: Reader | None = None
    ) -> list[list[int]]:
        """To calibrate on. That cuts answers short, so every second one skips its reasoning."""
        prompts: list[list[int]] = []
        faults = reader.faults if reader else Faults()
        for document in documents:
            with faults:
                prompts.append(self.prompt(document, reasoning=len(prompts) % 2 == 0))
        if not prompts:
            raise RdkError(f"every prompt of a source is bad, as {faults.first}")
        return prompts

    def spans(self, stream: Stream, reader: Reader) -> Iterator[Span]:
        for document in stream.documents:
            with reader.faults:
                try:
                    short, middles = _without_middles(document)
                    spans = list(self._spans(short, reader.corpus.all_turns))
                except Refusal as error:
                    raise RdkError(f"{document.where}: {error}") from error
                yield from (_with_middles(span, middles) for span in spans) if middles else spans

    def excerpts(self, spans: Iterable[Span], weight: float) -> Iterator[Excerpt]:
        for batch in chunks(spans, lambda span: len(span.text) + len(span.prompt) + 16, 1 << 18):
            texts = (span.text if isinstance(span.text, str) else "" for span in batch)
            for index, parts in groupby(self.stretches(texts), lambda pair: pair[0]):
                span = batch[index]
                prompt, ids = span.prompt, self.opening * span.opens
                for _, more in parts:
                    if len(ids) > _EXCERPT:
                        yield Excerpt(ids, prompt, weight)
                        prompt, ids = prompt and tuple(ids[-_CONTEXT:]), []
                    ids += more if isinstance(span.text, str) else span.text
                if ids := ids + self.closing * span.closes:
                    yield Excerpt(ids, prompt, weight)

    def _spans(self, document: Document, all_turns: bool) -> Iterator[Span]:
        """Of a conversation with answers, only the answers count, unless `all_turns`."""
        content, shared = document.content, document.shared
        if isinstance(content, str):
            yield Span(content, "", document.opens, document.closes)
        elif isinstance(content, tuple):
            ids = self._checked(content, document)
            if all_turns or document.mask is None:
                yield Span(ids[shared:])
                return
            end = 0
            for written, run in groupby(document.mask):
                start, end = end, end + sum(1 for _ in run)
                if written:
                    yield Span(ids[start:end], ids[max(start - _CONTEXT, 0) : start])
        elif all_turns and not shared:
            yield from self._conversation(content, document)
        elif answers := [i for i, turn in enumerate(content) if turn["role"] == "assistant"]:
            for i in answers:
                if i >= shared and not masked(content[i]):
                    yield self._answer(content[:i], content[i], document)
        else:
            for turn in content:
                ids = self._checked(turn.get("token_ids", ()), document)
                yield Span(ids) if ids else Span(turn["content"], "", True, True)

    def _answer(self, before: list[Message], answer: Message, document: Document) -> Span:
        template = self._template(document)
        if not before or all(turn["role"] == "assistant" for turn in before):  # a file of answers
            before = [{"role": "user", "content": ""}]
        prompt = self._asking(before, template, document)
        if ids := self._own_ids(answer, document):
            return Span(ids, prompt)
        if isinstance(prompt, str) and not self._is_rendered(before, template):
            return Span(emitted(template, before, prompt, answer), prompt)
        before = [{"role": "user", "content": ""}]
        return Span(emitted(template, before, template.render(before, ask=True), answer), prompt)

    def _conversation(self, turns: list[Message], document: Document) -> Iterator[Span]:
        template = self._template(document)
        if any("token_ids" in turn for turn in turns) or self._is_rendered(turns[:1], template):
            # A log has the prompt as the model read it, and then one answer.
            asked = [turn for turn in turns if turn["role"] != "assistant"]
            yield from [Span(self._asking(asked, template, document))] if asked else ()
            yield from (self._answer(asked, t, document) for t in turns if t["role"] == "assistant")
            return
        whole = template.render(turns, ask=False)
        yield Span(whole)
        # Templates drop earlier reasoning, and some drop whole messages.
        thoughts: Counter[str] = Counter()
        for turn in turns:
            inline, _, text = turn["content"].rpartition("</think>")
            own = (turn.get("reasoning_content", ""), inline.strip().removeprefix("<think>"))
            thoughts.update({thought.strip() for thought in own} - {""})
            calls = [c for c in turn.get("tool_calls", ()) if c["function"]["name"] not in whole]
            yield from [Span(spelt_out(calls))] if calls else ()
            if not shows(whole, text):
                message = f"the chat template leaves out or alters some {turn['role']} text"
                warnings.warn(f"{message}: counting it too", RdkWarning, stacklevel=2)
                yield Span(text)
        for thought, times in thoughts.items():
            yield from [Span(thought)] * (times - whole.count(thought))

    def _asking(self, turns: list[Message], template: ChatTemplate, document: Document) -> Text:
        if len(turns) == 1 and "token_ids" in turns[0]:
            return self._checked(turns[0]["token_ids"], document)
        if self._is_rendered(turns, template):
            return str(turns[0]["content"])
        return template.render(turns, ask=True)

    def _is_rendered(self, turns: list[Message], template: ChatTemplate) -> bool:
        """An engine logs a prompt with the template already applied."""
        if len(turns) != 1 or not template.source:
            return False
        header = template.header[0].strip()
        return len(header) > 8 and header in turns[0]["content"][-len(header) - 64 :]

    def _own_ids(self, answer: Message, document: Document) -> tuple[int, ...]:
        """The logged ids, unless the logged text shows them to be another tokenizer's."""
        ids, text = answer.get("token_ids", ()), answer["content"][:32].strip("\ufffd")
        if not ids or not text.strip():
            return self._checked(ids, document)
        if 0 <= min(ids) <= max(ids) < self.vocab_size and any(
            shows(self.tokenizer.decode(ids, skip_special_tokens=skip), text)
            for skip in (True, False)
        ):
            return tuple(ids)
        message = "the logged token ids do not spell the logged text here: counting the text"
        warnings.warn(message, RdkWarning, stacklevel=2)
        return ()

    def _checked(self, ids: tuple[int, ...], document: Document) -> tuple[int, ...]:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocab_size:
                raise RdkError(
                    f"{document.where}: id {token} is outside a vocabulary of {self.vocab_size:,}"
                )
        return ids

    def _template(self, document: Document) -> ChatTemplate:
        key = json.dumps(dict(document.options), default=str) if document.options else ""
        if key not in self._templates:
            if len(self._templates) > 256:  # each request of a log may bring options of its own
                self._templates.clear()
            self._templates[key] = ChatTemplate(self.tokenizer, document.options, self._stop_ids)
        return self._templates[key]


def _without_middles(document: Document) -> tuple[Document, list[str]]:
    """Rendering copies a text several times. So a mark stands in for the middle of a long one."""
    long: list[str] = []

    def shortened(value: Any) -> Any:
        if not isinstance(value, str) or len(value) <= 4 * _END:
            return value
        long.append(value)
        return f"{value[:_END]}rdk{len(long) - 1}middle{value[-_END:]}"

    if not isinstance(document.content, list):
        return document, long
    turns = [{key: shortened(value) for key, value in turn.items()} for turn in document.content]
    return replace(document, content=turns) if long else document, long


def _with_middles(span: Span, long: list[str]) -> Span:
    """Its prompt stays short: only the end of that is read."""
    if not isinstance(span.text, str):
        return span
    parts = re.split(r"rdk(\d+)middle", span.text)
    for at in range(1, len(parts), 2):
        text = long[int(parts[at])]
        if parts[at - 1].endswith(text[:_END]) and parts[at + 1].startswith(text[-_END:]):
            parts[at - 1 : at + 2] = parts[at - 1][:-_END], text, parts[at + 1][_END:]  # no copy
        else:
            parts[at] = text[_END:-_END]
    return replace(span, text="".join(parts))


def _whole(text: str) -> str:
    """Without any half of a surrogate pair, which JSON allows and UTF-8 does not."""
    if text.isascii() or not re.search("[\ud800-\udfff]", text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
