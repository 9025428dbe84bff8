"""A sketch head with no files, for an engine or a loop of the user's own."""

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.heads.full import FullHead
from rdk.heads.head import Head, top_tokens
from rdk.heads.sketch.quick import quick_fit
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.output_layer import OutputLayer


@torch.no_grad()
def fit_head(weight: Tensor, states: Tensor | None = None) -> Head:
    """A sketch head for `weight`, the [V, d] matrix that the drafter uses, and on its device.

    It is fitted as `--speculative-rdk-head auto` fits it: from the weight alone, or at half the
    size, with some [..., d] `states` that the drafter gives to its head. Two thousand are enough.
    """
    output = OutputLayer.of(weight)
    if not weight.numel() or not all(chunk.isfinite().all() for chunk in output.chunks()):
        raise RdkError("the weight is empty, or holds NaN or infinity")
    if states is None:
        return SketchHead(output, quick_fit(output))
    if states.shape[-1:] != (output.dim,) or not states.is_floating_point():
        found = f"{states.dtype} {list(states.shape)}"
        raise RdkError(f"this weight takes float states of width {output.dim}, not {found}")
    states = states.detach().reshape(-1, output.dim)
    if not states.isfinite().all():
        raise RdkError("the states hold NaN or infinity")
    if len((states := states[states.any(1)]).unique(dim=0)) < 2:
        raise RdkError("fitting needs at least two different states that are not zero, or none")
    return SketchHead(output, quick_fit(output, states, top_tokens(FullHead(output), states)))
