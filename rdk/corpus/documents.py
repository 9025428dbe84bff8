"""What every source is read into: plain text, a conversation or token ids."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

# As chat templates take it: "role", "content" as a string, and perhaps "reasoning_content" and
# "tool_calls". From a log, "token_ids" may hold the very tokens.
Message = dict[str, Any]
Content = str | list[Message] | tuple[int, ...]


@dataclass(frozen=True)
class Document:
    content: Content
    where: str  # file and line, for errors
    category: str
    # A long text comes in pieces, and only its ends get the tokenizer's special tokens.
    opens: bool = True
    closes: bool = True
    mask: tuple[bool, ...] | None = None  # of token ids: which ones the model wrote
    shared: int = 0  # leading messages or ids that the document before it has too
    options: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    is_request: bool = False  # whether a server got all of it, and it is no mere transcript


def masked(turn: Message) -> bool:
    """OpenAI's training files give the weight 0 to an answer that is not to be learnt."""
    return turn["role"] == "assistant" and turn.get("weight") in (0, "0")


def texts_of(document: Document) -> list[Any]:
    if not isinstance(content := document.content, list):
        return [content]
    return [turn.get(key, "") for turn in content for key in ("content", "reasoning_content")]


def with_options(
    documents: Iterable[Document], options: Mapping[str, Any] | None
) -> list[Document]:
    """For prompts that come from no `Corpus`, which would give them its template options."""
    return [replace(document, options=options or {}) for document in documents]
