"""The linear map that turns rows of the target's head into rows of the drafter's."""

import torch
from torch import Tensor

from rdk.output_layer import CHUNK, OutputLayer
from rdk.stats.moments import Moments

_RIDGE = 1e-4


class Regression:
    """Of the drafter's rows on the target's rows for the same tokens. It needs no text."""

    def __init__(self, own: OutputLayer, target: OutputLayer) -> None:
        pairs = zip(own.tokens.split(CHUNK), own.chunks(), strict=True)
        both = (torch.cat([target.rows(tokens).float(), rows], 1) for tokens, rows in pairs)
        moments, dim = sum(map(Moments.joint, both), Moments.empty()), target.dim
        gram = moments.variance[:dim, :dim]
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-30)
        self._slopes = torch.linalg.solve(gram, moments.variance[:dim, dim:])
        self._their_mean, self.mean = moments.mean[:dim], moments.mean[dim:]

    def bridge(self, gain: float = 1) -> Tensor:
        """[d' + 1, d]. `gain` scales how far each restored row lies from the drafter's mean row."""
        slopes = gain * self._slopes
        return torch.cat([slopes, (self.mean - self._their_mean @ slopes)[None]]).bfloat16()
