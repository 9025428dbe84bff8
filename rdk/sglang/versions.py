"""The versions of SGLang that RDK was tested with, and how it tries any other."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from rdk.errors import RdkError, first_line

logger = logging.getLogger(__name__)

TESTED = ("1.0.1", "0.5.23")


def is_tested() -> bool:
    return version("sglang").partition("+")[0] in TESTED


@contextmanager
def trying() -> Iterator[None]:
    """Blame another version for a name that has gone, or a call that no longer fits."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if is_tested():
            raise
        raise RdkError(f"{_untested()}, and cannot start in it: {first_line(error)}") from error


def warn_if_untested() -> None:
    if not is_tested():
        logger.warning("%s. Its hook points and its probe hold, so it goes on.", _untested())


def _untested() -> str:
    return f"RDK was tested with SGLang {' and '.join(TESTED)}, not {version('sglang')}"
