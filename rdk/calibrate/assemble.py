"""From a calibration to a bundle: fit the heads, measure how well each drafts, and write it all."""

from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from rdk.calibrate.reach import reach_of
from rdk.errors import RdkError
from rdk.heads.affinity import choose_temperature
from rdk.heads.boosted.fit import fit_boost
from rdk.heads.full import FullHead
from rdk.heads.head import Head, top_tokens
from rdk.heads.pruned import PrunedHead
from rdk.heads.remapped import in_target_ids
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.heads.sketch.tune import fit_sketch
from rdk.maps.select import rankings, select
from rdk.models.source import ModelSource
from rdk.output_layer import OutputLayer
from rdk.progress import Progress
from rdk.stats.calibration import Calibration
from rdk.stats.covariance import token_covariances
from rdk.stats.reservoir import Reservoir
from rdk.store.contents import write_bundle
from rdk.store.fingerprint import Fingerprint
from rdk.store.manifest import AffinitySettings, HeadResult, Manifest, Results
from rdk.store.sketch_file import StoredSketch


def assemble(
    folder: Path,
    about: Manifest,
    calibration: Calibration,
    output: OutputLayer,
    source: ModelSource,
    progress: Progress,
) -> dict[str, Tensor]:
    """There are a sketch and a boosted head if the calibration has a drafter's states.

    Gives, for each head worth serving, in which held-out trials it drafted the target's token.
    """
    fit, held_out, vocabulary = calibration.fit, calibration.held_out, about.vocabulary
    if not len(held_out) or max(fit.target.count, fit.drafter.count) < 2:
        raise RdkError("too little text to fit on some and measure on the rest")
    heads: dict[str, Head] = {"full": FullHead(output)}
    sketch = restored = None
    hits: dict[str, Tensor] = {}
    if output.token_ids is None:
        size = about.settings.size
        maps = {by: torch.tensor(select(fit, vocabulary, by, size)) for by in rankings(fit)}
        heads |= {by: PrunedHead(output, hot) for by, hot in maps.items()}
        if len(fit.tops):
            covariances = token_covariances(fit.tops["ids"], fit.tops["probs"], vocabulary.size)
            temperature = choose_temperature(output, maps["blend"], covariances, held_out)
            about = replace(about, affinity=AffinitySettings(temperature))
    if fit.drafter.count:
        sketch = StoredSketch.of(fit_sketch(output, calibration, progress), output)
        heads["sketch"] = SketchHead(output, sketch.fitted, fused=False)
        if len(calibration.lessons) and len(calibration.trials):
            fitted = fit_boost(output, sketch.fitted, calibration, progress)
            about = replace(about, boost=fitted.boost)
            hits = _engines_own(heads, output, calibration.trials)
            hits |= {"sketch": fitted.hits[""], "boosted": fitted.hits[fitted.boost.kept]}
            if fitted.restored and output.target is not None:
                bridge, of_all = fitted.restored
                restored = StoredSketch(of_all, Fingerprint.of(output.target), None, bridge)
    heads = {name: in_target_ids(head, output) for name, head in heads.items()}
    about = replace(about, shaping=output.transform, results=_measure(heads, held_out))
    reach = reach_of(output, calibration, source, hits.get("boosted"), about.traffic)
    about = replace(about, reach=reach)
    write_bundle(folder, about, calibration.whole, sketch, restored)
    return hits


def _engines_own(
    heads: dict[str, Head], output: OutputLayer, trials: Reservoir
) -> dict[str, Tensor]:
    """The hits of the full head and of the recommended map."""
    own = {"full": in_target_ids(heads["full"], output), "pruned": heads.get("blend")}
    wanted = trials["ids"][:, 0].cpu()
    return {name: top_tokens(h, trials["hidden"]) == wanted for name, h in own.items() if h}


def _measure(heads: dict[str, Head], held_out: Reservoir) -> Results:
    drafts = {name: top_tokens(head, held_out["hidden"]) for name, head in heads.items()}
    # An engine's record has the drafter's states, but not what the target made of them.
    has_target = "ids" in held_out.columns
    best = held_out["ids"][:, 0] if has_target else drafts["full"]
    hits = {name: int((tokens == best).sum()) for name, tokens in drafts.items()}
    rows = {
        name: HeadResult(
            head.bytes_per_step,
            agreement=100 * hits[name] / len(best),
            retention=100 * hits[name] / hits["full"] if hits["full"] else None,
        )
        for name, head in heads.items()
    }
    return Results(len(best), "target" if has_target else "full head", rows)
