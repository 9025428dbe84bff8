"""How long calls tell their caller where they are. The library itself never prints."""

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]
"""Called with a stage's name, the work done in it, and its total if that is known."""


def silent(stage: str, done: int, total: int | None) -> None:
    """Report nothing."""


class Tally:
    """Adds up one stage's work. Its total is an upper bound until the stage ends."""

    def __init__(self, progress: Progress, stage: str, total: int | None) -> None:
        self._progress, self._stage, self._total = progress, stage, total
        self._done = 0

    def add(self, amount: int) -> None:
        self._done += amount
        self._progress(self._stage, self._done, self._total and max(self._total, self._done))

    def expect(self, more: int) -> None:
        """Work that the total left out."""
        self._total = self._total and self._total + more

    def reset(self) -> None:
        self._done = 0

    def __enter__(self) -> "Tally":
        self.add(0)
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        if error is None:
            self._progress(self._stage, self._done, self._done)
