"""What is alike in the engines' command lines."""

from collections.abc import Sequence

from rdk.errors import RdkError
from rdk.serving.engine import Launcher


def naming_target(launcher: Launcher, flags: Sequence[str]) -> list[str]:
    """The engines' `serve` commands also take the model as their first word."""
    if launcher.read(flags).model:
        return list(flags)
    if not flags or flags[0].startswith("-"):
        raise RdkError(f"name the target with {launcher.MODEL_FLAG}")
    return [launcher.MODEL_FLAG, *flags]
