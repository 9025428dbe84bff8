"""From gathered statistics to a bundle's files: maps, the sketch, and how well each drafts."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rdk import bundle
from rdk.errors import RdkError
from rdk.files import save_pt
from rdk.heads.affinity import choose_temperature
from rdk.heads.base import Head, top_tokens
from rdk.heads.full import FullHead
from rdk.heads.loading import fitted_to
from rdk.heads.pruned import PrunedHead
from rdk.heads.sketch.head import SketchHead
from rdk.heads.sketch.storage import save_sketch
from rdk.heads.sketch.tune import choose_sketch
from rdk.manifest import AffinitySettings, HeadResult, Results
from rdk.maps.probs import probabilities
from rdk.maps.select import ranking, scores, select
from rdk.models.drafter import OutputLayer
from rdk.models.vocabulary import Vocabulary
from rdk.progress import Progress
from rdk.stats.covariance import token_covariances
from rdk.stats.gather import Gathered
from rdk.stats.statistics import Statistics


def rankings(statistics: Statistics) -> list[str]:
    return [by for by in bundle.MAPS if by != "var" or statistics.target.count]


def write_maps(folder: Path, statistics: Statistics, vocabulary: Vocabulary, size: int) -> None:
    """Every .pt file that these statistics allow."""
    for by in rankings(statistics):
        save_pt(select(statistics, vocabulary, by, size), folder / bundle.MAPS[by])
    if statistics.target.count:
        save_pt(probabilities(statistics, vocabulary), folder / bundle.PROBS)
        save_pt(statistics.target.variance.float(), folder / bundle.VARIANCE)


def hot_order(statistics: Statistics, output: OutputLayer) -> Tensor:
    """The rows of the weight, the likeliest first."""
    values = scores(statistics, "blend")
    return ranking(values if output.token_ids is None else values[output.token_ids])


def fit_and_measure(
    folder: Path,
    gathered: Gathered,
    output: OutputLayer,
    vocabulary: Vocabulary,
    size: int,
    progress: Progress,
) -> dict[str, Any]:
    """Save the sketch, if there are a drafter's states. Returns sections of the manifest."""
    fit, held_out, weight = gathered.fit, gathered.held_out, output.weight
    if not len(held_out) or max(fit.target.count, fit.drafter.count) < 2:
        raise RdkError("too little text to fit on some and measure on the rest")
    sections: dict[str, Any] = {"shaping": output.shaping}
    heads: dict[str, Head] = {"full": FullHead(weight)}
    if output.token_ids is None:
        maps = {by: torch.tensor(select(fit, vocabulary, by, size)) for by in rankings(fit)}
        heads |= {by: PrunedHead(weight, hot) for by, hot in maps.items()}
        if len(fit.tops):
            covariances = token_covariances(fit.tops["ids"], fit.tops["probs"], vocabulary.size)
            temperature = choose_temperature(
                weight, output.shaping, maps["blend"], covariances, held_out
            )
            sections["affinity"] = AffinitySettings(temperature)
    if fit.drafter.count:
        fitted = choose_sketch(
            weight, fit.drafter, hot_order(fit, output), held_out["hidden"], progress
        )
        save_sketch(folder, output, fitted)
        heads["sketch"], sections["sketch"] = (
            SketchHead(weight, fitted, fused=False),
            fitted.settings,
        )

    drafts = {
        name: top_tokens(fitted_to(output, head), held_out["hidden"])
        for name, head in heads.items()
    }
    # An engine's record has the drafter's states, but not what the target made of them.
    against: Any = "target" if "ids" in held_out.columns else "full head"
    best = held_out["ids"][:, 0] if against == "target" else drafts["full"]
    hits = {name: int((tokens == best).sum()) for name, tokens in drafts.items()}
    rows = {
        name: HeadResult(
            head.bytes_per_step,
            agreement=100 * hits[name] / len(best),
            retention=100 * hits[name] / hits["full"] if hits["full"] else None,
        )
        for name, head in heads.items()
    }
    return sections | {"results": Results(len(best), against, rows)}
