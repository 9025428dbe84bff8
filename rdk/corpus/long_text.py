"""Tokenising a long text a window at a time.

A tokenizer needs some hundred bytes of memory for each byte of a text, and each of its threads
keeps what it has once used. No place to cut is known in text without spaces. So the windows
overlap, and two are joined only where both give the same tokens, well away from either's edge.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

WINDOW, _MARGIN = 4096, 128  # characters
_STRIDE = WINDOW - 3 * _MARGIN  # the middle third of an overlap is compared
_AHEAD = 16  # windows tokenised together
_STARTS = 64  # to try for a window: in a run of one letter, the tokens depend on the start


class _Window(NamedTuple):
    start: int
    ids: list[int]
    encoding: Any

    def placed(self, overlap: int) -> dict[int, tuple[int, int]]:
        """By index, the place and id of each token in the middle of the overlap from there."""

        def place(index: int) -> int:
            return int(self.start + self.encoding.token_to_chars(index)[0])

        indices = range(len(self.ids))
        first, last = (bisect_left(indices, overlap + n * _MARGIN, key=place) for n in (1, 2))
        return {index: (place(index), self.ids[index]) for index in range(first, last)}


def is_long(text: str) -> bool:
    return len(text) > WINDOW * (4 if text.isascii() else 1)


def encode_in_windows(backend: Any, text: str) -> Iterator[list[int]]:
    """Together, the ids of the whole text."""

    def windows(starts: range, width: int = WINDOW) -> list[_Window]:
        found = backend.encode_batch(
            [text[s : s + width] for s in starts], add_special_tokens=False
        )
        return [_Window(start, one.ids, one) for start, one in zip(starts, found, strict=True)]

    def candidates(overlap: int) -> Iterator[_Window]:
        if not ahead or ahead[0].start != overlap:
            # After a join that needed another start, the next is likely to need one too.
            most = _AHEAD if (overlap - on_stride) % _STRIDE == 0 else 1
            ahead[:] = windows(range(overlap, len(text), _STRIDE)[:most])
        yield ahead.pop(0)
        for start in range(overlap + 1, overlap + _STARTS):
            yield from windows(range(start, start + 1))

    window, *ahead = windows(range(0, len(text), _STRIDE)[:_AHEAD])
    width, done, on_stride = WINDOW, 0, 0  # `done` of its tokens have been given
    while window.start + width < len(text):
        overlap = window.start + width - 3 * _MARGIN
        ours = window.placed(overlap)
        for following in candidates(overlap) if ours else ():
            if list((theirs := following.placed(overlap)).values()) == list(ours.values()):
                yield window.ids[done : min(ours)]
                window, width, done, on_stride = following, WINDOW, min(theirs), overlap
                break
        else:  # one token may span it all, as an unknown word does
            width *= 2
            (window,) = windows(range(window.start, window.start + 1), width)
    yield window.ids[done:]
