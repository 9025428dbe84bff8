"""What RDK keeps on this machine outside any bundle. docs/compare.md describes it."""

import math
import os
import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from rdk.errors import RdkError
from rdk.files import make_private

TRACES, RECOMMENDATIONS = "traces", "recommendations"
_LIMIT, _USUAL = "RDK_CACHE_GB", 4
# The folder may be one that the user also keeps other things in.
_OURS = re.compile(r"\.?[0-9a-f]{64}\.(safetensors|json)(\.\w+\.partial)?")


def cache_root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rdk"
    return Path(os.environ.get("RDK_CACHE") or usual)


def private_folder(kind: str) -> Path:
    """For its owner alone, as a trace tells of the prompts."""
    (folder := cache_root() / kind).mkdir(0o700, parents=True, exist_ok=True)
    make_private(folder)
    return folder


def limit() -> int:
    """The most bytes of traces that are kept between runs."""
    given = os.environ.get(_LIMIT) or _USUAL
    with suppress(ValueError):
        if 0 <= (gigabytes := float(given)) < math.inf:
            return round(gigabytes * 1e9)
    raise RdkError(f"{_LIMIT} must be a number of gigabytes, 0 or more, not {given!r}")


def sizes(kind: str) -> dict[Path, int]:
    """Of the files that RDK wrote, the one that was used longest ago first."""
    found = {}
    for file in (cache_root() / kind).glob("*"):
        with suppress(FileNotFoundError):  # another run has just removed it
            if _OURS.fullmatch(file.name):
                found[file] = file.stat()
    return {file: found[file].st_size for file in sorted(found, key=lambda f: found[f].st_mtime)}


def trim(kind: str, most: int, in_use: Container[Path] = ()) -> None:
    held = sizes(kind)
    excess = sum(held.values()) - most
    for file, size in held.items():
        if (excess > 0 or not most) and file not in in_use:
            file.unlink(missing_ok=True)
            excess -= size
