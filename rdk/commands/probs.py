"""`rdk probs`: the weaker-drafter probability file."""

from pathlib import Path

from torch import Tensor

from rdk.files import StrPath
from rdk.maps.probs import probabilities
from rdk.maps.save import check_holds_torch
from rdk.store.bundle import open_bundle
from rdk.store.contents import statistics_of
from rdk.store.exports import check_not_input
from rdk.store.origin import Origin, save_origin
from rdk.tensor_files import save_pt


def write_probs(
    bundle: StrPath, out: StrPath, *, by: str | None = None, smoothing: float = 1.0
) -> Tensor:
    """Write the weaker-drafter probability file, float32 [V], and return it.

    `by` is "mean", the default where the bundle has it, or "freq": the counts plus `smoothing`.
    """
    opened = open_bundle(bundle)
    probs = probabilities(statistics_of(opened), opened.about.vocabulary, by, smoothing)
    check_not_input(Path(out), opened.path)
    check_holds_torch(Path(out))
    save_pt(probs, Path(out))
    save_origin(Origin.of(opened.about), Path(out))
    return probs
