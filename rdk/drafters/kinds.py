"""The kinds of drafter, and the shapes of their drafts. A new kind is a file and an entry here."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from rdk.arguments import one_of
from rdk.errors import RdkError


class Kind(NamedTuple):
    where: str | None  # its subclass of `Drafter`; None if only an engine can run it
    shape: tuple[int, int, int]  # the usual steps, top-k and tokens
    own_rows: bool = False  # whether its head was trained for its own choice of tokens
    is_block: bool = False  # whether one pass drafts a whole chain


# Under the names that bundles store. A checkpoint is of the first kind that recognises it.
KINDS = {
    "DFLASH": Kind("dflash:DFlashDrafter", (15, 1, 16), is_block=True),
    "EAGLE3": Kind("eagle3:Eagle3Drafter", (5, 8, 64), own_rows=True),
    "EAGLE": Kind("eagle:EagleDrafter", (5, 8, 64)),
    "STANDALONE": Kind("small:SmallDrafter", (3, 1, 4)),
    "NEXTN": Kind(None, (3, 1, 4)),  # a model's own multi-token-prediction (MTP) layer
}
SMALL, MTP, DFLASH = "STANDALONE", "NEXTN", "DFLASH"


def kind_named(name: str | None) -> Kind:
    """With no drafter, the target drafts for itself as a small model would."""
    return KINDS[one_of(KINDS, "kind of drafter", name or SMALL)]


MAX_STEPS, MAX_TOKENS = 64, 1024


@dataclass(frozen=True)
class TreeShape:
    """Each step expands the `topk` likeliest paths. `tokens` are verified, the root among them."""

    steps: int
    topk: int
    tokens: int

    def __post_init__(self) -> None:
        if min(self.steps, self.topk, self.tokens - 1) < 1:
            raise RdkError(f"a draft needs at least 1 step, top-k 1 and 2 tokens, not {self}")
        if max(self.steps, self.topk) > MAX_STEPS or self.tokens > MAX_TOKENS:
            raise RdkError(
                f"the shape {self} is too large: a draft has at most {MAX_STEPS} steps, top-k "
                f"{MAX_STEPS} and {MAX_TOKENS:,} tokens"
            )
        most = 1 + self.topk + (self.steps - 1) * self.topk**2
        if self.tokens > most or (self.topk == 1 and self.tokens != most):
            limit = "exactly" if self.topk == 1 else "at most"
            raise RdkError(f"the shape {self} cannot be: those steps give {limit} {most} tokens")

    def __str__(self) -> str:
        return f"{self.steps}/{self.topk}/{self.tokens}"

    @staticmethod
    def usual_for(algorithm: str) -> "TreeShape":
        return TreeShape(*KINDS.get(algorithm, KINDS[SMALL]).shape)

    @staticmethod
    def parse(shape: "TreeShape | str | None", algorithm: str) -> "TreeShape":
        if shape is None:
            return TreeShape.usual_for(algorithm)
        if not (numbers := re.fullmatch(r"[/, ]+".join([r"(\d{1,18})"] * 3), str(shape).strip())):
            raise RdkError(f"a draft's shape is STEPS/TOPK/TOKENS, such as 5/8/64, not {shape!r}")
        parsed = TreeShape(*map(int, numbers.groups()))
        if parsed.topk > 1 and algorithm in KINDS and KINDS[algorithm].is_block:
            raise RdkError(f"{algorithm} drafts a chain, such as 7/1/8, and not the tree {parsed}")
        return parsed

    def server_args(self) -> list[str]:
        values = {"num-steps": self.steps, "eagle-topk": self.topk, "num-draft-tokens": self.tokens}
        return [word for name, n in values.items() for word in (f"--speculative-{name}", str(n))]
