"""How much of a bundle's maps is filler."""

import json
import os
from array import array

from rdk.maps.filler import filler_in
from rdk.store.bundle import MAPS, STATISTICS, Bundle


def filler_of(bundle: Bundle, by: str, size: int) -> float:
    """In percent, of the map that this ranking gives. The target's probabilities rank every id."""
    about = bundle.about
    if by != "freq" and MAPS["var"] in about.files:
        return 0
    if not bundle.has_statistics:
        from rdk.maps.checks import load_map  # `rdk show` otherwise needs no torch

        return filler_in(load_map(bundle.file(MAPS["freq"]), about.vocabulary.size).tolist())
    return 100 * max(size - _distinct_tokens(bundle), 0) / size


def _distinct_tokens(bundle: Bundle) -> int:
    """Without torch or numpy. A count has 8 bytes, and as an integer or a float 0 is the same."""
    with bundle.file(STATISTICS).open("rb") as file:
        tensors = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        file.seek(tensors["counts"]["data_offsets"][0], os.SEEK_CUR)
        counts = array("q", file.read(8 * bundle.about.vocabulary.tokens))
    return len(counts) - counts.count(0)
