"""From a name and a bundle to a head."""

import inspect
import runpy
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from rdk.bundle import SKETCH, Bundle, open_bundle, vocabulary_of
from rdk.errors import RdkError, RdkWarning
from rdk.files import StrPath, load_tensors, require_file
from rdk.heads.affinity import AffinityHead, LinearAffinityHead
from rdk.heads.base import Head
from rdk.heads.full import FullHead
from rdk.heads.materials import Materials
from rdk.heads.mean_row import MeanRowHead
from rdk.heads.prior import PriorHead
from rdk.heads.pruned import PrunedHead
from rdk.heads.remapped import Remapped
from rdk.heads.sketch.head import SketchHead
from rdk.logits import Shaping
from rdk.maps.checks import checked_ids
from rdk.models.drafter import OutputLayer

HEADS: dict[str, type[Head]] = {
    "full": FullHead,
    "pruned": PrunedHead,
    "prior": PriorHead,
    "mean-row": MeanRowHead,
    "affinity": AffinityHead,
    "affinity-linear": LinearAffinityHead,
    "sketch": SketchHead,
}


def load_head(
    bundle: StrPath, weight: Tensor, name: str = "sketch", *, token_map: Sequence[int] | None = None
) -> Head:
    """A head on `weight`, the [V, d] matrix that the drafter uses, and on its device.

    The sketch refuses any weights but those that it was fitted to. The heads that need a token map
    take the bundle's recommended one unless another is given.
    """
    opened = open_bundle(bundle)
    if weight.ndim != 2:
        raise RdkError(f"a head's weight is a V × d matrix, not of shape {list(weight.shape)}")
    size = vocabulary_of(opened).size
    token_ids = (
        load_tensors(opened.file(SKETCH)).get("token_ids") if opened.manifest["sketch"] else None
    )
    if len(weight) != (rows := size if token_ids is None else len(token_ids)):
        raise RdkError(f"{opened.path} is for a head of {rows:,} rows, not {len(weight):,}")
    output = OutputLayer(weight, size, token_ids, Shaping(**opened.manifest["shaping"]))
    hot = (
        None
        if token_map is None
        else checked_ids(torch.as_tensor(token_map), size, "the token map")
    )
    if hot is not None and name in HEADS and not HEADS[name].uses_map:
        message = f"the {name} head takes no token map, so the one given is not used"
        warnings.warn(message, RdkWarning, stacklevel=2)
    return make_head(head_class(name), output, opened, hot)


def head_class(name: str) -> type[Head]:
    """One of `HEADS`, or the one subclass of `Head` that a Python file of the user's defines."""
    if name in HEADS:
        return HEADS[name]
    if not name.endswith(".py"):
        raise RdkError(f"unknown head {name!r}: choose from {', '.join(HEADS)}, or name a .py file")
    require_file(Path(name))
    defined = [
        value
        for value in runpy.run_path(name, run_name="rdk_user_head").values()
        if inspect.isclass(value)
        and issubclass(value, Head)
        and value.__module__ == "rdk_user_head"
    ]
    if len(defined) != 1 or inspect.isabstract(defined[0]):
        raise RdkError(
            f"{name} must define one subclass of rdk.Head, with bytes_per_step and distribution"
        )
    return defined[0]


def make_head(
    kind: type[Head],
    output: OutputLayer,
    bundle: Bundle | None,
    token_map: Tensor | None = None,
    probs: Tensor | None = None,
) -> Head:
    if output.token_ids is not None and (kind.uses_map or token_map is not None):
        raise RdkError(
            "a token map cannot go on this EAGLE-3 head: its rows were trained for the tokens of "
            "its own d2t. Use the full or the sketch head"
        )
    return fitted_to(output, kind.make(Materials(output.weight, bundle, token_map, probs)))


def fitted_to(output: OutputLayer, head: Head) -> Head:
    """`head`, which knows only rows of the weight, as the drafter's head."""
    head.shaping = output.shaping
    return head if output.token_ids is None else Remapped(head, output.token_ids, output.vocab_size)
