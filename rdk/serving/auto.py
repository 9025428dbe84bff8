"""The head that needs no bundle."""

from dataclasses import replace
from pathlib import Path

import torch

from rdk.errors import RdkError
from rdk.heads.boosted.boosted_head import BoostedHead
from rdk.heads.boosted.bridge import Regression
from rdk.heads.boosted.numbers import Numbers
from rdk.heads.sketch.quick import quick_fit
from rdk.heads.sketch.restored_layer import RestoredLayer
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.output_layer import OutputLayer
from rdk.serving.room import KEPT
from rdk.serving.tap import Lessons, without_context
from rdk.store.record import has_traffic, read_record

# For each head that can be fitted so: whether it restores rows, and whether it takes the context.
ADDITIONS = {
    "boosted": (True, True),
    "restored": (True, False),
    "context": (False, True),
    "sketch": (False, False),
}
_NO_BONUS = [0.0] * 7


@torch.no_grad()
def from_weights(name: str, output: OutputLayer) -> SketchHead:
    """Until it has seen traffic, the context gives no bonus."""
    restores, takes_context = ADDITIONS[name]
    if restores and output.target is not None and output.foreign.any():
        bridge = Regression(output, output.target).bridge()
        output = RestoredLayer.joining(output, output.target, bridge, 0)
    elif name == "restored":
        raise RdkError("only a head that lacks tokens gets restored rows")
    if name == "sketch":
        return SketchHead(output, quick_fit(output))
    numbers = Numbers(weights=_NO_BONUS if takes_context else None)
    return BoostedHead(output, quick_fit(output), numbers)


def open_to_context(head: BoostedHead) -> BoostedHead:
    """The context may pay on a server's traffic, though it did not on a bundle's."""
    if head.takes_context:
        return head
    return BoostedHead(head.output, head.fitted, replace(head.numbers, weights=_NO_BONUS))


def recorded_lessons(folder: Path) -> Lessons | None:
    if not has_traffic(folder):
        return None
    calibration = read_record(folder).calibration
    if count := len(calibration.lessons):
        samples = [calibration.lessons, *filter(len, [calibration.trials])]
        names = ("hidden", "ids", "matches", "evidence")
        lessons = {name: torch.cat([own[name] for own in samples]) for name in names}
        held_out = torch.arange(len(lessons["ids"])) >= count
        return lessons | {"ids": lessons["ids"][:, 0], "held_out": held_out}
    if not len(calibration.held_out):
        return None
    hidden = calibration.held_out["hidden"][:KEPT]  # format 1 has states alone
    return without_context(hidden, torch.full([len(hidden)], -1, dtype=torch.int32))
