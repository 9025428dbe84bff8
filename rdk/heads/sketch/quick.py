"""Fitting a sketch at once, from few states or none, with no search for its setting."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.heads.sketch.fit import FittedSketch, SketchFitter
from rdk.heads.sketch.setting import Setting, full_rank, safe_rank
from rdk.heads.sketch.tune import hot_order, widest_shape
from rdk.output_layer import OutputLayer
from rdk.stats.moments import Moments
from rdk.stats.statistics import Statistics


def quick_fit(
    output: OutputLayer,
    states: Tensor | None = None,
    tokens: Tensor | None = None,
    setting: Setting | None = None,
    rows: Moments | None = None,
) -> FittedSketch:
    """The commonest of the `tokens` get hot rows, and after them the lowest ids."""
    usual = full_rank(output.dim) if states is None else safe_rank(output.dim)
    rank, hot, candidates = setting or (usual, *widest_shape(output))
    sketch = SketchFitter(output, _moments(output, states), rows).fit(rank)
    seen = torch.zeros(0, dtype=torch.long) if tokens is None else tokens.cpu()
    order = hot_order(Statistics(seen.bincount(minlength=output.vocab_size)), output)
    return FittedSketch(sketch, order[:hot].clone(), candidates)


def _moments(output: OutputLayer, states: Tensor | None) -> Moments:
    """As the kernels see states: all of one length. With none, any direction is as likely."""
    if states is None:
        spread, many = torch.eye(output.dim, dtype=torch.float64, device=output.device), 2.0**40
        return Moments(many, spread.new_zeros(output.dim), spread.mul_(many))
    states = states.to(output.device, torch.float32)
    return Moments.joint(F.normalize(states) * states.norm(dim=1).median(), torch.float32)
