"""From documents to token ids."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from rdk.corpus.documents import Document, Message
from rdk.errors import RdkError, first_line

_BATCH = 1 << 20  # characters tokenised in one call, on all cores


@dataclass(frozen=True)
class Excerpt:
    """Tokens to count, with the conversation that they answer, if any."""

    tokens: list[int]
    prompt: str
    category: str


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # What `encode` puts around a text, such as a beginning-of-sequence token.
        (bare,), whole = self.encode(["a"]), tokenizer.encode("a")
        at = next(i for i in range(len(whole)) if whole[i : i + len(bare)] == bare)
        self.opening: list[int] = whole[:at]
        self._closing: list[int] = whole[at + len(bare) :]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Adds no special tokens, and never truncates or pads."""
        if self._backend is None:
            return [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        self._backend.no_truncation()
        self._backend.no_padding()
        try:
            encoded = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except TypeError:  # half of a surrogate pair, which JSON allows and UTF-8 does not
            mended = [t.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for t in texts]
            encoded = self._backend.encode_batch_fast(mended, add_special_tokens=False)
        return [encoding.ids for encoding in encoded]

    def prompt(self, document: Document) -> list[int]:
        """The document up to its first answer, as the model would be asked it."""
        content = document.content
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        roles = [message["role"] for message in messages]
        if "user" not in roles:
            raise RdkError(f"{document.where}: a prompt needs a user message")
        text = self._render(messages[: roles.index("user") + 1], document, ask=True)
        return self.encode([text])[0]

    def excerpts(self, documents: Iterable[Document]) -> Iterator[Excerpt]:
        batch: list[tuple[Document, str, str]] = []
        size = 0
        for document in documents:
            for prompt, text in self._spans(document):
                batch.append((document, prompt, text))
                size += len(prompt) + len(text) + 16
            if size > _BATCH:
                yield from self._encode_spans(batch)
                batch, size = [], 0
        yield from self._encode_spans(batch)

    def _encode_spans(self, spans: list[tuple[Document, str, str]]) -> Iterator[Excerpt]:
        encoded = self.encode([text for _, _, text in spans])
        for (document, prompt, _), ids in zip(spans, encoded, strict=True):
            if not prompt:
                ids = self.opening * document.opens + ids + self._closing * document.closes
            if ids:
                yield Excerpt(ids, prompt, document.category)

    def _spans(self, document: Document) -> Iterator[tuple[str, str]]:
        """(prompt, text) pairs. Of a conversation with answers, only the answers are text."""
        if isinstance(messages := document.content, str):
            yield "", messages
            return
        answers = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
        if not answers:
            yield from (("", message["content"]) for message in messages)
        for i in answers:
            # Each answer is rendered as the last: some templates drop earlier turns' reasoning.
            prompt = self._render(messages[:i], document, ask=True)
            whole = self._render(messages[: i + 1], document, ask=False)
            answer = whole[len(prompt) :] if whole.startswith(prompt) else messages[i]["content"]
            # The line break after the stop token is the template's, not the model's.
            yield prompt, answer.rstrip("\n")

    def _render(self, messages: list[Message], document: Document, *, ask: bool) -> str:
        if not self._tokenizer.chat_template:
            turns = "\n\n".join(message["content"] for message in messages)
            return str(self._tokenizer.decode(self.opening)) + turns + "\n\n" * ask
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=ask
                )
            )
        except (TemplateError, TypeError) as error:
            raise RdkError(
                f"{document.where}: the chat template refuses it: {first_line(error)}"
            ) from error
