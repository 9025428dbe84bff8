"""From a bundle to a head."""

from torch import Tensor

from rdk.bundle import SKETCH, open_bundle
from rdk.errors import RdkError
from rdk.files import StrPath
from rdk.heads.base import Head
from rdk.heads.sketch.storage import load_sketch


def load_head(bundle: StrPath, weight: Tensor) -> Head:
    """The bundle's sketch head on `weight`, the [V, d] head that the drafter uses.

    The head runs on the weight's device and refuses any weights but those it was fitted to.
    """
    opened = open_bundle(bundle)
    if opened.manifest.get("sketch") is None:
        raise RdkError(f"{opened.path} has no sketch head: run `rdk build` with --draft")
    return load_sketch(opened.path / SKETCH, weight)
