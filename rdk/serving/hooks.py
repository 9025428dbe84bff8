"""Wrapping an engine's functions. SGLang's own hook registry would only log a failure to do so."""

import functools
import logging
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rdk.errors import RdkError

logger = logging.getLogger(__name__)


def around(owner: Any, name: str, hook: Callable[..., Any], *, static: bool = False) -> None:
    """Have `hook(original, ...)` called in place of `owner.name`. Raises if there is none."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, staticmethod(wrapper) if static else wrapper)


def after(owner: Any, name: str, hook: Callable[..., object]) -> None:
    """Have `hook(result, ...)` called when `owner.name` returns."""

    def both(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        hook(result, *args, **kwargs)
        return result

    around(owner, name, both)


def ahead_of(owner: Any, name: str, hook: Callable[[], object]) -> None:
    """Have `hook()` called before each call of `owner.name`."""

    def both(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hook()
        return original(*args, **kwargs)

    around(owner, name, both)


@contextmanager
def hooked(owner: Any, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """`around`, for a while."""
    original = getattr(owner, name)
    around(owner, name, hook)
    try:
        yield
    finally:
        setattr(owner, name, original)


def check_points(engine: str, version: str, tested: Sequence[str], points: Iterable[str]) -> None:
    """An untested version may run if it has all `points`, each written `module:Class.method`."""
    if version.partition("+")[0] in tested:
        return
    known = f"RDK was tested with {engine} {' and '.join(tested)}"
    if missing := [point for point in points if not _exists(point)]:
        raise RdkError(f"{known}. {version} lacks what it hooks: {', '.join(missing)}")
    logger.warning("%s. %s has all that it hooks, so it runs if its probe holds", known, version)


def _exists(point: str) -> bool:
    try:
        pkgutil.resolve_name(point)
    except (ImportError, AttributeError):
        return False
    return True
