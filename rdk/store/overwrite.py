"""The one rule for every writer: RDK replaces a file only if it is still as RDK wrote it.

The proof travels with the file, so it holds on any machine. A file with room for text has a seal,
which is its own SHA-256. Any other file has its SHA-256 in a sealed one: a manifest or a sidecar.
"""

import hashlib
import re
import zlib
from pathlib import Path

from rdk.errors import RdkError
from rdk.files import check_writable, file_digest

_PREFIX = "rdk-sha256-"
BLANK_SEAL = _PREFIX + "0" * 64  # a writer puts this where the seal is to go
PNG_KEY = "Seal"  # of the text chunk that holds it
_SEAL = re.compile(f"{_PREFIX}[0-9a-f]{{64}}".encode())
_LARGEST_SEALED = 1 << 28  # bytes: a model's weights are refused unread


def check_overwrite(path: Path, force: bool = False, digest: str | None = None) -> None:
    """Whether `path` may be written. `digest` is the SHA-256 that RDK noted for it, if any."""
    check_writable(path)
    if force or not path.exists() or not (size := path.stat().st_size):
        return
    if digest:
        is_ours = file_digest(path) == digest
    else:
        is_ours = size <= _LARGEST_SEALED and is_sealed(path.read_bytes())
    if not is_ours:
        raise refusal(path)


def refusal(name: object, cause: str = "RDK did not write it, or it was changed since") -> RdkError:
    return RdkError(
        f"will not overwrite {name}: {cause}. To write there all the same, give --force "
        "(force=True in Python)"
    )


def sealed(content: bytes) -> bytes:
    """With its own digest in place of `BLANK_SEAL`."""
    seal = _PREFIX + hashlib.sha256(content).hexdigest()
    return _swapped(content, BLANK_SEAL.encode(), seal.encode())


def is_sealed(content: bytes) -> bool:
    """Whether it has a seal, and no byte has changed since."""
    blanked = (_swapped(content, seal, BLANK_SEAL.encode()) for seal in {*_SEAL.findall(content)})
    return any(sealed(one) == content for one in blanked)


def _swapped(content: bytes, old: bytes, new: bytes) -> bytes:
    if content.startswith(b"\x89PNG"):  # a chunk ends in its checksum
        start = f"tEXt{PNG_KEY}\0".encode()
        old, new = (seal + zlib.crc32(start + seal).to_bytes(4) for seal in (old, new))
    return content.replace(old, new)
