"""`rdk convert`: a token map in another engine's format."""

import warnings
from pathlib import Path

from rdk.errors import RdkWarning
from rdk.files import StrPath
from rdk.maps.load import read_map
from rdk.store.bundle import MAPS, open_bundle
from rdk.store.exports import export_map
from rdk.store.hub import located
from rdk.store.manifest import MANIFEST
from rdk.store.origin import read_origin


def convert(
    source: StrPath,
    out: StrPath,
    *,
    format: str | None = None,
    vocab_size: int | None = None,
    values: str | None = None,
    force: bool = False,
) -> list[int]:
    """Write the map in `source`, of any format, in another. Returns its ids.

    `values` says whether a vector that could be either holds "ids" or "offsets". `force` replaces
    a file that is not as RDK wrote it.
    """
    source, out = located(source), Path(out)
    if (source / MANIFEST).is_file():
        source = open_bundle(source).file(MAPS["blend"])
    origin = read_origin(source)
    found = read_map(source, vocab_size, values, mend=True)
    ids: list[int] = found.ids.tolist()
    size = found.vocab_size or (origin.vocab_size if origin else None)
    if (
        export_map(ids, source, out, format, size, origin, as_rows=found.as_rows, force=force)
        != ids
    ):
        warnings.warn(
            f"{out} has the ids sorted, and {source} has them in another order: a head that was "
            "trained on that order needs its rows sorted too, or --format modelopt, which keeps it",
            RdkWarning,
            stacklevel=2,
        )
    return ids
