"""The call that gave a result, so that it can be made again."""

import inspect
import os
from collections.abc import Callable, Mapping

from rdk.store.bundle import Bundle


def spelt_call(function: Callable[..., object], arguments: Mapping[str, object]) -> str:
    """With the arguments that differ from their defaults, but for callbacks, which only watch."""
    given = [
        f"{name}={_spelt(arguments[name])}"
        for name, parameter in inspect.signature(function).parameters.items()
        if not inspect.isfunction(parameter.default) and arguments[name] != parameter.default
    ]
    return f"rdk.{function.__name__}({', '.join(given)})"


def _spelt(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelt, value))}]"
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, Bundle):
        return repr(value.reference)
    return repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
