"""Recognising a head's weights without keeping them, in any float dtype."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.output_layer import OutputLayer


@dataclass(frozen=True)
class Fingerprint:
    """Every row's projection on two random directions. A hash would not survive rounding."""

    probes: Tensor  # float32 [d, 2] of -1 and 1
    marks: Tensor  # float32 [rows, 2]

    @staticmethod
    def of(output: OutputLayer) -> "Fingerprint":
        generator = torch.Generator().manual_seed(0)
        probes = torch.randint(2, (output.dim, 2), generator=generator) * 2.0 - 1
        return Fingerprint(probes, _measure(output, probes)[0])

    def matches(self, other: "Fingerprint") -> bool:
        same_shape = len(self.probes) == len(other.probes) and len(self.marks) == len(other.marks)
        return same_shape and bool((self.marks - other.marks).norm() <= 0.01 * self.marks.norm())

    def check(self, output: OutputLayer, owner: str) -> None:
        """Of a shard, only its own rows."""
        start, rows = (output.shard.start, output.shard.total) if output.shard else (0, len(output))
        if (shape := [len(self.marks), len(self.probes)]) != [rows, output.dim]:
            raise RdkError(f"{owner} is for weights of shape {shape}, not {[rows, output.dim]}")
        marks, norms = _measure(output, self.probes)
        # bfloat16 moves a mark by about 0.2% of its row's norm; float16 flushes tiny weights.
        slack = 0.02 * norms + 2e-7 * output.dim**0.5
        errors = (marks - self.marks[start : start + len(marks)]).abs().amax(1) / slack
        if not (errors.max() <= 1 and errors.mean() <= 0.25):
            raise RdkError(
                f"{owner} was fitted to other weights (row {start + errors.argmax()} differs "
                "most): run `rdk build` for this drafter"
            )


def _measure(output: OutputLayer, probes: Tensor) -> tuple[Tensor, Tensor]:
    parts = [(rows @ probes.to(rows.device), rows.norm(dim=1)) for rows in output.chunks()]
    marks, norms = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    return marks, norms
