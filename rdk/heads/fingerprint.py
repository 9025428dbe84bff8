"""Recognising a head's weights without keeping them, in any float dtype."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rdk.errors import RdkError

_CHUNK = 4096


@dataclass(frozen=True)
class Fingerprint:
    """Every row's projection on two random directions. A hash would not survive rounding."""

    probes: Tensor  # float32 [d, 2] of -1 and 1
    marks: Tensor  # float32 [V, 2]

    @staticmethod
    def of(weight: Tensor) -> "Fingerprint":
        generator = torch.Generator().manual_seed(0)
        probes = torch.randint(2, (weight.shape[1], 2), generator=generator) * 2.0 - 1
        return Fingerprint(probes, _measure(weight, probes)[0])

    def rows(self, start: int, stop: int) -> "Fingerprint":
        return Fingerprint(self.probes, self.marks[start:stop])

    def matches(self, other: "Fingerprint") -> bool:
        same_shape = (self.probes.shape, self.marks.shape) == (
            other.probes.shape,
            other.marks.shape,
        )
        return same_shape and bool((self.marks - other.marks).norm() <= 0.01 * self.marks.norm())

    def check(self, weight: Tensor, owner: str) -> None:
        shape = [len(self.marks), len(self.probes)]
        if list(weight.shape) != shape:
            raise RdkError(
                f"{owner} was fitted to weights of shape {shape}, not {list(weight.shape)}"
            )
        if weight.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise RdkError(f"{owner} needs the head's weights unquantised, not as {weight.dtype}")
        marks, norms = _measure(weight, self.probes)
        # bfloat16 moves a mark by about 0.2% of its row's norm; float16 flushes tiny weights.
        slack = 0.02 * norms + 2e-7 * shape[1] ** 0.5
        errors = (marks - self.marks).abs().amax(1) / slack
        if not (errors.max() <= 1 and errors.mean() <= 0.25):
            raise RdkError(
                f"{owner} was fitted to other weights (row {errors.argmax()} differs most): "
                "run `rdk build` for this drafter"
            )


def _measure(weight: Tensor, probes: Tensor) -> tuple[Tensor, Tensor]:
    probes = probes.to(weight.device)
    parts = [
        (rows @ probes, rows.norm(dim=1))
        for rows in map(Tensor.float, weight.detach().split(_CHUNK))
    ]
    marks, norms = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    return marks, norms
