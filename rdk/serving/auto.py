"""The head that needs no bundle."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.heads.boosted.boosted_head import BoostedHead
from rdk.heads.boosted.bridge import Regression
from rdk.heads.boosted.numbers import Numbers
from rdk.heads.sketch.fit import FittedSketch
from rdk.heads.sketch.quick import quick_fit
from rdk.heads.sketch.restored_layer import RestoredLayer
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.output_layer import OutputLayer
from rdk.serving.room import KEPT
from rdk.serving.tap import Lessons, without_context
from rdk.store.record import has_traffic, vocab_size_of
from rdk.store.record_parts import read_traffic

logger = logging.getLogger(__name__)

# For each head that can be fitted so: whether it restores rows, and whether it takes the context.
# On top of the context, restored rows gain almost nothing: see docs/auto.md.
ADDITIONS = {
    "boosted": (False, True),
    "restored": (True, False),
    "context": (False, True),
    "sketch": (False, False),
}
# The context's weights before the first refit, from experiments/first_head.py. They cost a drafter
# that already copies well nothing.
FIRST_WEIGHTS = [0.12, -0.52, 0.66, 0.09, 6.06, -0.03, -0.44]


@torch.no_grad()
def from_weights(name: str, output: OutputLayer) -> SketchHead:
    restores, takes_context = ADDITIONS[name]
    if restores and (output.target is None or not output.foreign.any()):
        raise RdkError("only a head that lacks tokens gets restored rows")
    if restores and output.target is not None:
        bridge = Regression(output, output.target).bridge()
        output = RestoredLayer.joining(output, output.target, bridge, 0)
    else:
        output = replace(output, target=None)  # so that no refit copies it to the host
    if name == "sketch":
        return SketchHead(output, _first_fit(output))
    numbers = Numbers(weights=FIRST_WEIGHTS if takes_context else None)
    return BoostedHead(output, _first_fit(output), numbers)


def _first_fit(output: OutputLayer) -> FittedSketch:
    """On the device, in the room that the engine keeps for its graphs and activations."""
    with suppress(torch.OutOfMemoryError):
        return quick_fit(output).map(Tensor.cpu)
    logger.warning("RDK fits its first sketch on the host, as the device has too little room")
    return quick_fit(output.to("cpu"))


def open_to_context(head: BoostedHead) -> BoostedHead:
    """The context may pay on a server's traffic, though it did not on a bundle's."""
    if head.takes_context:
        return head
    return BoostedHead(head.output, head.fitted, replace(head.numbers, weights=FIRST_WEIGHTS))


def recorded_lessons(folder: Path, dim: int) -> Lessons | None:
    """Whatever of a record is whole. Nothing in it keeps a server from starting."""
    try:
        if not has_traffic(folder):
            return None
        calibration, _, left_out = read_traffic(folder, vocab_size_of(folder), dim)
    except (OSError, RdkError) as error:
        logger.warning("RDK begins without its record: %s", error)
        return None
    for sentence in left_out:
        logger.warning("RDK leaves out a part of its record: %s", sentence)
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
