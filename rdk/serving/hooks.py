"""Wrapping an engine's functions. SGLang's own hook registry would only log a failure to do so."""

import functools
from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str, hook: Callable[..., Any], *, static: bool = False) -> None:
    """Have `hook(original, ...)` called in place of `owner.name`. Raises if there is none."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, staticmethod(wrapper) if static else wrapper)


def after(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Have `hook(result, ...)` called when `owner.name` returns."""

    def both(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        hook(result, *args, **kwargs)
        return result

    around(owner, name, both)
