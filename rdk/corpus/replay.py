"""From conversations to the requests that a server got: one for each answer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import xxhash

from rdk.corpus.documents import Content, Document, Message, masked


@dataclass(frozen=True)
class Asked:
    document: Document  # all that the model read
    answer: Message | None  # what it wrote, if that was kept
    conversation: int  # the requests of one are alike, so intervals resample them together


def replay(documents: Iterable[Document]) -> Iterator[Asked]:
    """In a log, each request repeats those before it as its history. They are replayed once."""
    logged: dict[int, int] = {}  # each record's last request, and its conversation
    for conversation, document in enumerate(documents):
        found = list(_requests(document))
        keys = list(_digests(content for content, _ in found))
        first = max((i + 1 for i, key in enumerate(keys[:-1]) if key in logged), default=0)
        logged[keys[-1]] = own = logged[keys[first - 1]] if first else conversation
        for content, answer in found[first:]:
            yield Asked(replace(document, content=content, mask=None), answer, own)


def _requests(document: Document) -> Iterator[tuple[Content, Message | None]]:
    content = document.content
    if isinstance(content, list):
        yield from _turns(content, document.is_request)
    elif isinstance(content, tuple) and (False, True) in pairwise(document.mask or ()):
        end = 0
        for written, run in groupby(document.mask or ()):
            start, end = end, end + sum(1 for _ in run)
            if written and start:
                yield content[:start], {"content": "", "token_ids": content[start:end]}
    else:
        yield content, None


def _turns(turns: list[Message], is_request: bool) -> Iterator[tuple[Content, Message | None]]:
    roles = [turn["role"] for turn in turns]
    first = roles.index("user") if "user" in roles else len(turns)
    answered = [
        at
        for at in range(first + 1, len(turns))
        if roles[at] == "assistant" != roles[at - 1] and not masked(turns[at])
    ]
    yield from ((turns[:at], turns[at]) for at in answered)
    # Of a transcript, no server got what follows the last answer. Of a list of questions, all but
    # the first would need the model's own answers.
    if roles[-1] != "assistant" and (is_request or (not answered and "assistant" in roles[first:])):
        yield turns, None
    elif not answered:
        yield turns[: first + 1], None


def _digests(requests: Iterable[Content]) -> Iterator[int]:
    """Each of these goes on from the one before it."""
    digest, done = xxhash.xxh3_64(), 0
    for content in requests:
        for item in [content] if isinstance(content, str) else content[done:]:
            # Clients send an answer back with other fields than it came with.
            gist = (item["role"], item["content"]) if isinstance(item, dict) else item
            digest.update(f"{gist!a},".encode())
        done = len(content)
        yield digest.intdigest()
