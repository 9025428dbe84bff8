"""What a reading found, to be told once it is over."""

import logging
import warnings
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

from rdk.errors import RdkWarning

_LOG = logging.getLogger("rdk.corpus")
_LISTED = 6


class Use(StrEnum):
    """What is used of a document."""

    TEXT = "all the text"
    IDS = "every id"
    ANSWERS = "the answers"
    PROMPTS = "the prompts"
    CONVERSATIONS = "whole conversations"
    LINES = "each line as a prompt"
    REQUESTS = "each record's prompts"


@dataclass
class Findings:
    """Of one source. The dicts keep their keys in the order in which they came."""

    name: str
    layouts: dict[str, None] = field(default_factory=dict)
    counted: Counter[str] = field(default_factory=Counter)  # documents, by what counts of them
    set_aside: dict[str, None] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)  # a field's path, and where it first was
    mixed: str = ""  # where a file first changed its layout, and how
    failed: Counter[str] = field(default_factory=Counter)  # requests with no answer, by file

    def line(self) -> str:
        aside = f"; leaving out {_listed(self.set_aside)}" if self.set_aside else ""
        return f"{self.name}: {_listed(self.layouts)}; using {_listed(self.counted)}{aside}"

    def warnings(self) -> list[str]:
        notes = [
            f"{where}: {path} could hold text, and was not read: --column {path} reads it alone, "
            f"and --ignore {path} leaves it out"
            for path, where in list(self.unread.items())[:_LISTED]
        ]
        if more := list(self.unread)[_LISTED:]:
            notes.append(f"{self.name}: nor were these read: {', '.join(more)}")
        notes += [
            f"{file}: requests with no answer were left out: {n:,}"
            for file, n in self.failed.items()
        ]
        if self.mixed:
            notes.append(self.mixed)
        if self.counted[Use.ANSWERS] and (n := self.counted[Use.PROMPTS]):
            notes.append(f"{self.name}: records with no answer count their prompts: {n:,}")
        return notes


def tell(sources: list[Findings]) -> None:
    """One line to the logger `rdk.corpus`, which the command line shows, and any warnings."""
    if sources:
        _LOG.info("%s", ". ".join(found.line() for found in sources))
    for found in sources:
        for note in found.warnings():
            warnings.warn(note, RdkWarning, stacklevel=3)


def _listed(names: dict[str, None] | Counter[str]) -> str:
    return ", ".join(list(names)[:_LISTED]) + ", ..." * (len(names) > _LISTED)
