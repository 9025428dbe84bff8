"""What is alike in the engines' command lines."""

import re
from collections.abc import Sequence

from rdk.errors import RdkError
from rdk.serving.engine import Launcher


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
