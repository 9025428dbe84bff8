"""`rdk convert`: a token map in another engine's format."""

import warnings
from pathlib import Path

from rdk.errors import RdkWarning
from rdk.files import StrPath
from rdk.maps.load import read_map
from rdk.store.bundle import MAPS, open_bundle
from rdk.store.exports import export_map
from rdk.store.manifest import MANIFEST
from rdk.store.origin import read_origin


def convert(
    source: StrPath,
    out: StrPath,
    *,
    format: str | None = None,
    vocab_size: int | None = None,
    values: str | None = None,
) -> list[int]:
    """Write the map in `source`, of any format, in another. Returns its ids.

    `values` says whether a vector that could be either holds "ids" or "offsets".
    """
    source, out = Path(source), Path(out)
    if (source / MANIFEST).is_file():
        source = open_bundle(source).file(MAPS["blend"])
    origin = read_origin(source)
    found = read_map(source, vocab_size, values)
    ids: list[int] = found.ids.tolist()
    if found.head_rows and ids != sorted(ids) and format in ("d2t", "speculators", "trtllm"):
        message = f"the head in {source} has its rows in another order than the sorted map written"
        warnings.warn(message, RdkWarning, stacklevel=2)
    size = found.vocab_size or (origin.vocab_size if origin else None)
    export_map(ids, source, out, format, size, origin)
    return ids
