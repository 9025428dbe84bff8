"""A new bundle's first recommendation, from its held-out text and its heads' times."""

import warnings
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from rdk.drafters.kinds import SMALL, TreeShape
from rdk.errors import RdkError, RdkWarning, first_line
from rdk.evaluate.advice import FEWEST_POSITIONS, recommend
from rdk.evaluate.filler import filler_of
from rdk.evaluate.results import Row, fill_figures
from rdk.evaluate.speed import Speed, cycle_of, time_heads
from rdk.heads.registry import head_class
from rdk.output_layer import OutputLayer
from rdk.serving.lines import Lines
from rdk.stats.calibration import Calibration
from rdk.store.bundle import Bundle
from rdk.store.materials import Shelf, make_head
from rdk.store.recommendation import Recommendation, remember

_CONTEXT = 256  # tokens of a request
_PARTS = 64  # of the trials, which are resampled as prompts would be


@torch.no_grad()
def recommend_for(
    bundle: Bundle, output: OutputLayer, calibration: Calibration, hits: Mapping[str, Tensor]
) -> None:
    """At batch 1. `hits` say in which trials each head drafted rightly, the full one first."""
    try:
        if hits:
            remember(_weigh(bundle, output, calibration.trials["hidden"], hits), bundle)
    except (RdkError, torch.OutOfMemoryError) as error:  # the bundle is written, and will serve
        warnings.warn(f"cannot recommend a setting: {first_line(error)}", RdkWarning, stacklevel=3)


def _weigh(
    bundle: Bundle, output: OutputLayer, states: Tensor, hits: Mapping[str, Tensor]
) -> Recommendation:
    about, shelf = bundle.about, Shelf(bundle)
    shape = TreeShape.parse(about.serving.tree, about.models.algorithm or SMALL)
    cycle = cycle_of(about.models, shape, 1, _CONTEXT, output)
    sizes = {True: ("blend", about.settings.size), False: (None, about.vocabulary.size)}
    rows = [Row(name, *sizes[head_class(name).uses_map]) for name in hits]
    for row in filter(lambda row: row.map, rows):
        row.filler = filler_of(bundle, "blend", row.size)
    heads = [make_head(head_class(name), output, shelf) for name in hits]
    text = torch.arange(_CONTEXT) % about.vocabulary.size
    time_heads(rows, heads, states.to(output.device), text, cycle)

    parts = np.arange(trials := len(hits["full"])) % _PARTS
    sizes_of_parts = np.bincount(parts).astype(float)
    sums = [
        {"agreement": np.bincount(parts, own.numpy()), "positions": sizes_of_parts}
        for own in hits.values()
    ]
    speed = Speed(cycle, "agreement", rows[0]).over_full
    drawn = fill_figures(rows, sums, [""] * len(sizes_of_parts), "agreement", speed)
    evidence = f"{trials:,} held-out positions of the calibration text"
    speeds, lines = [own["speedup"] for own in drawn], Lines(bundle, str(shape))
    return recommend(rows, speeds, cycle, evidence, lines, rough=trials < FEWEST_POSITIONS)
