"""`rdk probs`: the weaker-drafter probability file."""

from pathlib import Path

from torch import Tensor

from rdk.files import StrPath
from rdk.maps.probs import probabilities
from rdk.maps.save import check_holds_torch
from rdk.store.bundle import open_bundle
from rdk.store.contents import statistics_of
from rdk.store.exports import export
from rdk.store.origin import Origin
from rdk.tensor_files import pt_bytes


def write_probs(
    bundle: StrPath,
    out: StrPath,
    *,
    by: str | None = None,
    smoothing: float = 1.0,
    force: bool = False,
) -> Tensor:
    """Write the weaker-drafter probability file, float32 [V], and return it.

    `by` is "mean", the default where the bundle has it, or "freq": the counts plus `smoothing`.
    `force` replaces a file that is not as RDK wrote it.
    """
    opened = open_bundle(bundle)
    probs = probabilities(statistics_of(opened), opened.about.vocabulary, by, smoothing)
    check_holds_torch(Path(out))
    export({Path(out): pt_bytes(probs)}, opened.path, Origin.of(opened.about), force)
    return probs
