"""What is alike in the engines' command lines."""

import re
from collections.abc import Sequence
from typing import Protocol, cast

from rdk.errors import RdkError
from rdk.serving.engine import Launcher


class Spelling(Protocol):
    """What a launcher's module also says, for comparing and timing."""

    def context_length(self, flags: Sequence[str]) -> int | None:
        """If the flags set one."""

    def sampling_flags(self, kind: str) -> list[str]:
        """That have drafts drawn, and verified by rejection sampling. Empty if it has none."""


def spelling_of(launcher: Launcher) -> Spelling:
    return cast(Spelling, launcher)


def tokens_in(text: str | None) -> int | None:
    """Both engines read 8k as 8,000 and 8K as 8,192. None for any other word, such as "auto"."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", text or "")
    scales = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    return int(float(found[1]) * scales[found[2]]) if found else None


def naming_target(launcher: Launcher, flags: Sequence[str]) -> list[str]:
    """The engines' `serve` commands also take the model as their first word."""
    if launcher.read(flags).model:
        return list(flags)
    if not flags or flags[0].startswith("-"):
        raise RdkError(f"name the target with {launcher.MODEL_FLAG}")
    return [launcher.MODEL_FLAG, *flags]
