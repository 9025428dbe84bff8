"""What a drafter loses if its head has rows for only some of the target's tokens."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rdk.printing import printable


@dataclass(frozen=True)
class Share:
    """Of some text. The rest are percentages, and None where they were not measured."""

    tokens: int
    outside: float  # of those tokens: the drafter has no row for them
    probability: float | None  # the target's, on all tokens that the drafter has no row for
    won_back: float | None  # of the tokens outside: the boosted head drafts them rightly

    @staticmethod
    def of(
        tokens: float, outside: float, probability: float | None, won: float | None, tried: float
    ) -> "Share":
        """The boosted head `won` so many of the outside tokens that it `tried`."""
        return Share(
            round(tokens),
            100 * outside / tokens,
            None if probability is None else 100 * probability,
            None if won is None or not tried else 100 * won / tried,
        )


@dataclass(frozen=True)
class Lacking:
    id: int
    text: str
    count: int

    def __str__(self) -> str:
        """A part of a character has no text of its own."""
        name = f"id {self.id}" if "\ufffd" in self.text else printable(repr(self.text))
        return f"{name}×{self.count}"


@dataclass(frozen=True)
class Reach:
    rows: int  # the tokens that the drafter can draft
    vocabulary: int  # the target's
    whole: Share
    categories: dict[str, Share]  # of prompts, or in a bundle the tokens' scripts
    commonest: list[Lacking]  # of the tokens outside

    def summary(self, text: str = "these answers") -> str:
        whole = self.whole
        said = f"{can_draft(self.rows, self.vocabulary)} In {text}, {whole.outside:.1f}% of the "
        said += "tokens are out of its reach"
        if whole.probability is not None:
            said += f", and so is {whole.probability:.1f}% of the target's probability"
        if whole.won_back is not None:
            said += f". The boosted head drafts {whole.won_back:.0f}% of those tokens rightly"
        return f"{said}."

    def table(self) -> tuple[list[str], list[list[str]]]:
        """A header, and a row for each category."""
        shares = [*self.categories.items(), ("all", self.whole)][len(self.categories) == 1 :]
        columns = {
            "category": [name for name, _ in shares],
            "tokens": [f"{share.tokens:,}" for _, share in shares],
            "out of reach %": [_percent(share.outside) for _, share in shares],
            "of probability %": [_percent(share.probability) for _, share in shares],
            "boosted wins back %": [_percent(share.won_back) for _, share in shares],
        }
        columns = {name: cells for name, cells in columns.items() if any(cells[:-1] or cells)}
        return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]

    def examples(self, most: int = 12) -> str:
        return "  ".join(map(str, self.commonest[:most]))


def commonest(counts: Sequence[float], spell: Callable[[list[int]], str]) -> list[Lacking]:
    """From how often each id occurred outside."""
    ids = heapq.nlargest(20, range(len(counts)), key=counts.__getitem__)
    return [Lacking(i, spell([i]), round(counts[i])) for i in ids if counts[i]]


def can_draft(rows: int, vocabulary: int) -> str:
    return f"The drafter's own head can draft {rows:,} of the target's {vocabulary:,} tokens."


def _percent(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"
