"""The kinds of drafter. A new one is a file in this folder and an entry here."""

from typing import NamedTuple

from rdk.arguments import one_of


class Kind(NamedTuple):
    where: str | None  # its subclass of `Drafter`; None if only an engine can run it
    shape: tuple[int, int, int]  # the usual steps, top-k and tokens
    own_rows: bool = False  # whether its head was trained for its own choice of tokens


# Under the names that bundles store. A checkpoint is of the first kind that recognises it.
KINDS = {
    "EAGLE3": Kind("eagle3:Eagle3Drafter", (5, 8, 64), own_rows=True),
    "EAGLE": Kind("eagle:EagleDrafter", (5, 8, 64)),
    "STANDALONE": Kind("small:SmallDrafter", (3, 1, 4)),
    "NEXTN": Kind(None, (3, 1, 4)),  # a model's own multi-token-prediction (MTP) layer
}
SMALL, MTP = "STANDALONE", "NEXTN"


def kind_named(name: str | None) -> Kind:
    """With no drafter, the target drafts for itself as a small model would."""
    return KINDS[one_of(KINDS, "kind of drafter", name or SMALL)]
