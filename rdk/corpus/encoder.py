"""From documents to the text that counts, and from that to token ids."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from rdk.batching import chunks
from rdk.corpus.documents import Document, Message
from rdk.corpus.sources import Reader, Stream
from rdk.errors import RdkError, first_line


@dataclass(frozen=True)
class Span:
    """Text or ids to count, with the rendered conversation that they answer, if any."""

    text: str | tuple[int, ...]
    prompt: str = ""
    opens: bool = False  # whether the tokenizer's special tokens go before it
    closes: bool = False


@dataclass(frozen=True)
class Excerpt:
    """A span as tokens."""

    tokens: list[int]
    prompt: str
    weight: float


class Encoder:
    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # What `encode` puts around a text, such as a beginning-of-sequence token.
        (bare,), whole = self.encode(["a"]), tokenizer.encode("a")
        at = next(i for i in range(len(whole)) if whole[i : i + len(bare)] == bare)
        self.opening: list[int] = whole[:at]
        self.closing: list[int] = whole[at + len(bare) :]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Adds no special tokens, and never truncates or pads."""
        if self._backend is None:
            return [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        self._backend.no_truncation()
        self._backend.no_padding()
        try:
            encoded = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except TypeError:  # half of a surrogate pair, which JSON allows and UTF-8 does not
            mended = [
                t.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for t in texts
            ]
            encoded = self._backend.encode_batch_fast(mended, add_special_tokens=False)
        return [encoding.ids for encoding in encoded]

    def prompt(self, document: Document) -> list[int]:
        """The document up to its first answer, as the model would be asked it."""
        content = document.content
        if isinstance(content, tuple):
            return list(self._checked(content, document))
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        roles = [message["role"] for message in messages]
        if "user" not in roles:
            raise RdkError(f"{document.where}: a prompt needs a user message")
        text = self._render(messages[: roles.index("user") + 1], document, ask=True)
        return self.encode([text])[0]

    def prompts(self, documents: Iterable[Document], reader: Reader) -> list[list[int]]:
        prompts = []
        for document in documents:
            with reader.faults:
                prompts.append(self.prompt(document))
        if not prompts:
            raise RdkError(f"every prompt of a source is bad, as {reader.faults.first}")
        return prompts

    def spans(self, stream: Stream, reader: Reader) -> Iterator[Span]:
        for document in stream.documents:
            with reader.faults:
                yield from list(self._spans(document, reader.corpus.all_turns))

    def excerpts(self, spans: Iterable[Span], weight: float) -> Iterator[Excerpt]:
        for batch in chunks(spans, lambda span: len(span.text) + len(span.prompt) + 16, 1 << 18):
            encoded = iter(self.encode([span.text for span in batch if isinstance(span.text, str)]))
            for span in batch:
                ids = next(encoded) if isinstance(span.text, str) else list(span.text)
                if ids := self.opening * span.opens + ids + self.closing * span.closes:
                    yield Excerpt(ids, span.prompt, weight)

    def _spans(self, document: Document, all_turns: bool) -> Iterator[Span]:
        """Of a conversation with answers, only the answers count, unless `all_turns`."""
        content = document.content
        if isinstance(content, str):
            yield Span(content, "", document.opens, document.closes)
        elif isinstance(content, tuple):
            yield Span(self._checked(content, document))
        elif all_turns:
            yield Span(self._render(content, document, ask=False))
        elif answers := [i for i, turn in enumerate(content) if turn["role"] == "assistant"]:
            yield from (self._answer(content[:i], content[i], document) for i in answers)
        else:
            yield from (Span(turn["content"], "", True, True) for turn in content)

    def _answer(self, before: list[Message], answer: Message, document: Document) -> Span:
        # Each answer is rendered as the last: some templates drop earlier turns' reasoning.
        before = before or [{"role": "user", "content": ""}]
        prompt = self._render(before, document, ask=True)
        whole = self._render([*before, answer], document, ask=False)
        if (spelt := _spelt_out(answer, whole[len(prompt) :])) is not answer:
            answer, whole = spelt, self._render([*before, spelt], document, ask=False)
        if not whole.startswith(prompt):
            return Span(_spelt_out(answer, "")["content"], prompt)
        # The line break after the stop token is the template's, not the model's.
        return Span(whole[len(prompt) :].rstrip("\n"), prompt)

    def _checked(self, ids: tuple[int, ...], document: Document) -> tuple[int, ...]:
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocab_size:
                raise RdkError(
                    f"{document.where}: id {token} is outside a vocabulary of {self.vocab_size:,}"
                )
        return ids

    def _render(self, messages: list[Message], document: Document, *, ask: bool) -> str:
        if not self.tokenizer.chat_template:
            turns = "\n\n".join(message["content"] for message in messages)
            return str(self.tokenizer.decode(self.opening)) + turns + "\n\n" * ask
        try:
            render = self.tokenizer.apply_chat_template
            return str(render(messages, tokenize=False, add_generation_prompt=ask))
        except (TemplateError, TypeError) as error:
            raise RdkError(
                f"{document.where}: the chat template refuses it: {first_line(error)}"
            ) from error


def _spelt_out(answer: Message, rendered: str) -> Message:
    """The answer with any reasoning and tool calls that a template left out put into its text."""
    reasoning = answer.get("reasoning_content", "").strip()
    calls = [call["function"] for call in answer.get("tool_calls", [])]
    # The answer's own words may name a function, or repeat the reasoning.
    added = rendered.replace(answer["content"].strip(), "", 1) if reasoning or calls else ""
    before = [reasoning] if reasoning not in added else []
    after = [
        json.dumps(c, ensure_ascii=False, default=str) for c in calls if c["name"] not in added
    ]
    if not before and not after:
        return answer
    return answer | {"content": "\n".join(filter(None, [*before, answer["content"], *after]))}
