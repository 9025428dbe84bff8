"""A bundle's head, for an engine or a loop of the user's own."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from rdk.errors import RdkError, RdkWarning
from rdk.files import StrPath
from rdk.heads.head import Head
from rdk.heads.registry import HEADS, head_class
from rdk.maps.checks import checked_ids
from rdk.output_layer import OutputLayer
from rdk.store.bundle import open_bundle
from rdk.store.materials import Shelf, make_head


def load_head(
    bundle: StrPath,
    weight: Tensor,
    name: str = "sketch",
    *,
    token_map: Sequence[int] | None = None,
    target_weight: Tensor | None = None,
    sampled: bool = False,
) -> Head:
    """A head on `weight`, the [V, d] matrix that the drafter uses, and on its device.

    A fitted head refuses any weights but those that it was fitted to. The heads that need a token
    map take the bundle's recommended one unless another is given. The boosted head restores an
    EAGLE-3 head's rows from `target_weight`, and has other numbers for drafts that are `sampled`.
    """
    shelf, kind = Shelf(open_bundle(bundle)), head_class(name)
    about, size = shelf.bundle.about, shelf.bundle.about.vocabulary.size
    token_ids = shelf.sketch.token_ids if about.sketch else None
    target = None if target_weight is None else OutputLayer.of(target_weight).to(weight.device)
    output = OutputLayer(weight.detach(), size, token_ids, about.shaping, target=target)
    if len(output) != (rows := size if token_ids is None else len(token_ids)):
        raise RdkError(f"{shelf.bundle.path} is for a head of {rows:,} rows, not {len(output):,}")
    if token_map is None:
        return make_head(kind, output, shelf, sampled=sampled)
    if name in HEADS and not kind.uses_map:
        message = f"the {name} head takes no token map, so the one given is not used"
        warnings.warn(message, RdkWarning, stacklevel=2)
    hot = checked_ids(torch.as_tensor(token_map), size, "the token map")
    return make_head(kind, output, shelf, hot, sampled=sampled)
