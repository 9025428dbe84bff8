"""Whether a head would pay, from its acceptance and its time."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from rdk.decode.decoder import Decoder
from rdk.evaluate.intervals import Draws, ratio
from rdk.evaluate.results import Comparison, Row
from rdk.output_layer import OutputLayer

_WORTH = 1.01


@dataclass(frozen=True)
class CycleModel:
    """Decoding is bound by memory: all else in a cycle takes the full head's time for each byte."""

    steps: int
    passes: int  # of the drafter and its head
    metric: str
    full: float  # microseconds of the full head
    rest: float  # of the target's pass and the drafter's

    @staticmethod
    def of(decoder: Decoder, metric: str, full: float) -> "CycleModel":
        target, drafter, passes = decoder.target, decoder.drafter, decoder.passes
        read = _weights(target.decoder) * target.bytes_per_weight
        read += _bytes(target.output_layer(bias=False))
        read += passes * _weights(drafter.body) * drafter.bytes_per_weight
        rest = full * read / _bytes(drafter.output)
        return CycleModel(decoder.shape.steps, passes, metric, full, rest)

    def speedup(self, row: Row, own: dict[str, Draws], full: dict[str, Draws]) -> Draws:
        cycle, full_cycle = (
            self.rest + self.passes * t for t in (row.microseconds or 0, self.full)
        )
        return ratio(self._accept_length(own), self._accept_length(full)) * full_cycle / cycle

    def _accept_length(self, figures: dict[str, Draws]) -> Draws:
        """As decoded, or else that of a chain whose steps succeed independently."""
        if "accept_length" in figures:
            return figures["accept_length"]
        return np.power.outer(figures[self.metric] / 100, np.arange(self.steps + 1)).sum(1)  # type: ignore[no-any-return]


def _bytes(head: OutputLayer) -> int:
    return len(head) * head.row_bytes


def _weights(model: nn.Module) -> int:
    """Those that a step reads: of an embedding, next to none."""
    modules = (module for module in model.modules() if not isinstance(module, nn.Embedding))
    return sum(weight.numel() for module in modules for weight in module.parameters(recurse=False))


def advise(comparison: Comparison) -> None:
    """Recommend the fastest setting whose gain is beyond doubt, if there is one."""
    rows = [row for row in comparison.results[1:] if "speedup" in row.figures]
    speedup = {row.label: row.figures["speedup"] for row in rows}
    paying = [label for label, gain in speedup.items() if gain.value >= _WORTH and gain.low > 1]
    best = comparison.recommended = max(paying, key=lambda name: speedup[name].value, default=None)
    if best is None:
        comparison.advice = "No setting would clearly pay: keep the full head, with no map."
    else:
        factor = speedup[best].value
        comparison.advice = f"Recommended: {best}, at about {factor:.2f}× the full head's speed."
    if slower := [label for label, gain in speedup.items() if gain.high < 1]:
        more = f"; and {len(slower) - 3} more" if len(slower) > 3 else ""
        comparison.advice += f" Serving would be slower with: {'; '.join(slower[:3])}{more}."
