"""Fitting a sketch: two eigendecompositions and a rounding pass. docs/sketch.md has the maths."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rdk.heads.sketch.setting import Setting
from rdk.kernels.choice import kernels_for
from rdk.kernels.operands import Sketch, pack
from rdk.output_layer import OutputLayer
from rdk.stats.moments import Moments

_BLOCK = 32  # columns rounded between two updates of the rest
_QUERY_SPREAD = 14  # of z, in int8 steps: 9 deviations fit, and rounding adds 0.04% of noise
_ALLOWANCE = 2  # deviations of a token's own error added to its estimate


@dataclass(frozen=True)
class FittedSketch:
    sketch: Sketch
    hot: Tensor  # int64 [H], rows of the output layer on this rank
    candidates: int

    @property
    def setting(self) -> Setting:
        return Setting(len(self.sketch.offset), len(self.hot), self.candidates)

    def map(self, move: Callable[[Tensor], Tensor]) -> "FittedSketch":
        sketch = Sketch(**{name: move(tensor) for name, tensor in vars(self.sketch).items()})
        return FittedSketch(sketch, move(self.hot), self.candidates)

    def of_rank(self, output: OutputLayer) -> "FittedSketch":
        """Of a fit to all rows, the part for those that this rank holds."""
        if output.shard is None:
            return self
        held, hot = output.held, self.hot - output.shard.start
        rows = {name: getattr(self.sketch, name)[held] for name in ("codes", "scale", "bias")}
        hot = hot[(hot >= 0) & (hot < len(output.weight))]
        hot = hot if len(hot) else hot.new_zeros(1)
        return FittedSketch(replace(self.sketch, **rows), hot, self.candidates)


class SketchFitter:
    """Does once the work that every rank of sketch shares."""

    def __init__(self, output: OutputLayer, states: Moments, rows: Moments | None = None) -> None:
        """`rows` are the `row_moments`, if they are known."""
        self._output, rows = output, rows or row_moments(output)
        self._mean, covariance = states.mean.to(output.device), states.variance.to(output.device)
        self._length = (self._mean.square().sum() + covariance.trace()).sqrt().float()
        self._centre = rows.mean.float()

        # With covariance L Lᵀ, a row's logit error is the length of its error times L.
        variances, axes = torch.linalg.eigh(covariance)
        thin = len(variances) / states.count  # few states leave directions unseen
        floor = 0.05 * variances.median().abs() + 0.1 * thin * variances.mean()
        variances = variances.clamp(min=0) + floor
        spreads = variances.clamp(min=1e-30).sqrt()
        root = axes * spreads
        energies, turn = torch.linalg.eigh(root.T @ rows.variance @ root)
        self._energies = energies.flip(0).clamp(min=1e-9 * float(energies[-1]) + 1e-60)
        self._to_components = (root @ turn.flip(1)).float()  # for rows of W
        self._from_states = ((axes / spreads) @ turn.flip(1)).T

    def fit(self, rank: int) -> Sketch:
        kept = min(rank, len(self._energies))
        sizes = self._energies[:kept].sqrt()
        # A random rotation gives all columns one spread, so that one grid suits them all.
        noise = torch.randn(rank, kept, generator=torch.Generator().manual_seed(0))
        mix = torch.linalg.qr(noise.to(sizes)).Q.T  # [kept, rank], orthonormal rows
        encode, decode = mix / sizes[:, None], mix.T * sizes
        query_covariance = decode @ decode.T
        feedback = _error_feedback(query_covariance)
        unit = float(query_covariance.diagonal().mean().sqrt()) / _QUERY_SPREAD

        encoder, decoder, feedback, mean = (
            x.float() for x in (encode, decode, feedback, self._mean)
        )
        codes, scales, biases, errors = [], [], [], []
        for part in self._output.chunks():
            rows = part - self._centre
            exact = rows @ self._to_components
            levels = _round(exact[:, :kept] @ encoder, feedback)
            guess = levels @ decoder
            length, guess_length = exact.norm(dim=1), guess.norm(dim=1)
            cosine = ((guess * exact[:, :kept]).sum(1) / (length * guess_length)).nan_to_num()
            # Least squares would shrink the estimate just where it counts: at a state that
            # points along the token's own row. This scale makes it right there.
            scale = length / guess_length / cosine.clamp(min=0.25)
            error = length * (1 - cosine.square()).clamp(min=0).sqrt()
            codes.append(pack(levels))
            scales.append(scale * unit)
            biases.append(rows @ mean + _ALLOWANCE * error)
            errors.append(error)

        projection = decode @ self._from_states[:kept] / unit
        gain = 2.0 ** math.ceil(math.log2(projection.abs().max()))
        projection = (projection / gain).bfloat16()
        bias = torch.cat(biases)
        level = bias.median()
        return Sketch(
            projection=projection,
            gain=torch.tensor(gain),
            offset=(gain * projection.double() @ self._mean).float(),
            codes=torch.cat(codes),
            scale=torch.cat(scales).bfloat16(),
            bias=(bias - level).bfloat16(),
            length=self._length,
            centre=self._centre,
            level=level,
            error=torch.cat(errors).mean(),
        )


def row_moments(output: OutputLayer) -> Moments:
    return sum((Moments.joint(part, torch.float32) for part in output.chunks()), Moments.empty())


def _error_feedback(covariance: Tensor) -> Tensor:
    """Row i: how the later columns best make up for an error in column i (GPTQ's rule)."""
    damping = 1e-3 * covariance.diagonal().mean() * torch.eye(len(covariance)).to(covariance)
    factor: Tensor = torch.linalg.cholesky(torch.linalg.inv(covariance + damping), upper=True)
    return factor / factor.diagonal()[:, None]


def _round(values: Tensor, feedback: Tensor) -> Tensor:
    """[N, r] to levels -3, -1, 1 and 3, on a step of each row's own spread: best for a Gaussian."""
    step = values.square().mean(1, keepdim=True).sqrt()
    columns = (values / step).nan_to_num().T.contiguous()
    round_block = kernels_for(values.device).round_block
    for start in range(0, len(columns), _BLOCK):
        end = start + _BLOCK
        errors = round_block(columns[start:end], feedback[start:end, start:end])
        columns[end:].addmm_(feedback[start:end, end:].T, errors, alpha=-1)
    return 2 * columns.T
