"""The built-in heads, by name. A new one is a file in this folder and an entry here."""

import inspect
import pkgutil
import runpy
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rdk.errors import RdkError
from rdk.files import require_file

if TYPE_CHECKING:  # the command line lists and checks the names without torch
    from rdk.heads.head import Head


class Entry(NamedTuple):
    where: str
    needs: str | None = None  # a section of the manifest that not every bundle has
    usual: bool = True  # whether `rdk compare` shows it unasked


HEADS = {
    "full": Entry("full:FullHead"),
    "pruned": Entry("pruned:PrunedHead"),
    "prior": Entry("prior:PriorHead"),
    "mean-row": Entry("prior:MeanRowHead"),
    "affinity": Entry("affinity:AffinityHead", needs="affinity"),
    "affinity-linear": Entry("affinity:LinearAffinityHead"),
    "sketch": Entry("sketch.sketch_head:SketchHead", needs="sketch"),
    "boosted": Entry("boosted.boosted_head:BoostedHead", needs="boost"),
    "restored": Entry("boosted.boosted_head:RestoredHead", needs="boost", usual=False),
    "context": Entry("boosted.boosted_head:ContextHead", needs="boost", usual=False),
}
NAMES = f"{', '.join(HEADS)}, or a .py file of yours"


def check_name(name: str) -> None:
    if name.endswith(".py"):
        require_file(Path(name))
    elif name not in HEADS:
        raise RdkError(f"unknown head {name!r}: choose from {NAMES}")


def head_class(name: str) -> "type[Head]":
    """One of `HEADS`, or the one subclass of `Head` that a Python file of the user's defines."""
    from rdk.heads.head import Head

    check_name(name)
    if name in HEADS:
        kind: type[Head] = pkgutil.resolve_name(f"rdk.heads.{HEADS[name].where}")
        return kind
    classes = filter(inspect.isclass, runpy.run_path(name, run_name="rdk_user_head").values())
    defined = [c for c in classes if issubclass(c, Head) and c.__module__ == "rdk_user_head"]
    if len(defined) != 1 or inspect.isabstract(defined[0]):
        raise RdkError(f"{name} must define one rdk.Head, with bytes_per_step and distribution")
    return defined[0]
