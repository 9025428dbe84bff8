"""Tokenising a long text a window at a time: a tokenizer needs some 200 bytes for each byte.

No place to cut is known in text without spaces. So the windows overlap, and two are joined only
where both have given the same tokens for a good stretch, well away from either one's edge.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

LONG, WINDOW = 1 << 17, 1 << 15  # characters
_STARTS = 64  # to try for the next window: in a run of one letter, the tokens depend on the start


def encode_in_windows(backend: Any, text: str) -> Iterator[list[int]]:
    """Together, the ids of the whole text."""
    start, width, done = 0, WINDOW, 0  # `done` tokens of this window have been given
    window = backend.encode(text[:width], add_special_tokens=False)
    while start + width < len(text):
        if found := _next_window(backend, text, start, width, window):
            yield window.ids[done : found[0]]
            (_, start, window, done), width = found, WINDOW
        else:  # one token may span it all, as an unknown word does
            width *= 2
            window = backend.encode(text[start : start + width], add_special_tokens=False)
    yield window.ids[done:]


def _next_window(
    backend: Any, text: str, start: int, width: int, window: Any
) -> tuple[int, int, Any, int] | None:
    """The token of `window` at which to go on, and the next one's start, tokens and that token."""
    margin = WINDOW // 32
    edge = start + width - 3 * margin
    ours = _placed(window, start, edge + margin, edge + 2 * margin)
    for begin in range(edge, edge + min(_STARTS, margin)) if ours else ():
        trial = backend.encode(text[begin : start + width], add_special_tokens=False)
        if list(_placed(trial, begin, edge + margin, edge + 2 * margin).values()) == list(
            ours.values()
        ):
            following = backend.encode(text[begin : begin + WINDOW], add_special_tokens=False)
            theirs = _placed(following, begin, edge + margin, edge + 2 * margin)
            if list(theirs.values()) == list(ours.values()):
                return min(ours), begin, following, min(theirs)
    return None


def _placed(window: Any, start: int, low: int, high: int) -> dict[int, tuple[int, int]]:
    """The tokens that begin from `low` to `high` of the text: by index, each one's place and id."""
    ids = window.ids

    def place(index: int) -> int:
        return int(start + window.token_to_chars(index)[0])

    first, last = (bisect_left(range(len(ids)), bound, key=place) for bound in (low, high))
    return {index: (place(index), ids[index]) for index in range(first, last)}
