"""`rdk merge`: one bundle from the statistics of several."""

import shutil
import warnings
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import torch
from msgspec.structs import astuple

from rdk import bundle
from rdk.bundle import Bundle, open_bundle, origin_of, statistics_of, vocabulary_of
from rdk.errors import RdkError, RdkWarning
from rdk.files import StrPath, real_path
from rdk.heads.sketch.fit import SketchFitter
from rdk.heads.sketch.head import sketch_bytes
from rdk.heads.sketch.storage import Fitted, load_sketch, save_sketch
from rdk.manifest import Settings, SketchSettings, Text
from rdk.maps.select import map_size
from rdk.models.identity import differ
from rdk.models.loading import Loading
from rdk.models.pair import load_pair
from rdk.stats.statistics import Statistics
from rdk.workflows.assembly import hot_order, write_maps
from rdk.workflows.workspace import workspace


@torch.no_grad()
def merge(
    bundles: Sequence[StrPath],
    out: StrPath,
    *,
    size: int | str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Bundle:
    """Add the bundles' statistics, cut the maps anew, and refit the sketch if any has one."""
    parts = [open_bundle(path) for path in bundles]
    _check(parts, Path(out))
    first, vocabulary = parts[0].about, vocabulary_of(parts[0])
    size = map_size(size or first.settings.size, vocabulary)
    with_head = [part for part in parts if part.about.sketch]
    for one, other in combinations(with_head, 2):
        _check_same_drafter(one, other)

    statistics = sum(map(statistics_of, parts), Statistics.empty(vocabulary.size))
    leader = (with_head or parts)[0].about
    writes = bundle.COUNTED.union(*(part.about.files for part in parts))
    with workspace(out, writes=writes) as work:
        write_maps(work.staging, statistics, vocabulary, size)
        options = Loading.choose(device, None, trust_remote_code)
        bundle.write_core(
            work.staging,
            vocabulary,
            statistics,
            sketch=_refit(work.staging, with_head, statistics, options) if with_head else None,
            models=leader.models,
            serving=leader.serving,
            shaping=leader.shaping,
            affinity=next(filter(None, (part.about.affinity for part in parts)), None),
            draft_marks=next(filter(None, (part.about.draft_marks for part in with_head)), {}),
            data=Text(
                sources=[str(part.path) for part in parts],
                weights=[],
                tokens=sum(part.about.data.tokens for part in parts),
                skipped=sum(part.about.data.skipped for part in parts),
            ),
            settings=Settings(size),
        )
    return open_bundle(out)


def _check_same_drafter(one: Bundle, other: Bundle) -> None:
    ours, theirs = one.about, other.about
    if (
        ours.models.algorithm != theirs.models.algorithm
        or differ(ours.draft_marks, theirs.draft_marks)
        or not load_sketch(one)[1].matches(load_sketch(other)[1])
    ):
        raise RdkError(f"{one.path} and {other.path} were built for different drafters")
    if ours.models.draft != theirs.models.draft and not (ours.draft_marks and theirs.draft_marks):
        message = f"cannot tell whether {ours.models.draft} and {theirs.models.draft} are the same"
        warnings.warn(message, RdkWarning, stacklevel=3)


def _check(parts: Sequence[Bundle], out: Path) -> None:
    if len(parts) < 2:
        raise RdkError("merging needs at least two bundles")
    if real_path(out) in {real_path(part) for part in parts}:
        raise RdkError(f"will not overwrite {out}: it is part of the input")
    first = origin_of(parts[0])
    for part in parts[1:]:
        origin_of(part).check(part.path, first.model, vocabulary_of(parts[0]))
        if (size := origin_of(part).vocab_size) != first.vocab_size:
            raise RdkError(f"{part.path} has a vocab_size of {size:,}, not {first.vocab_size:,}")
    if len(targets := {origin_of(part).model for part in parts}) > 1:
        warnings.warn(
            f"merging the statistics of {' and '.join(sorted(targets))}", RdkWarning, stacklevel=3
        )


def _refit(
    folder: Path, parts: Sequence[Bundle], statistics: Statistics, options: Loading
) -> SketchSettings:
    """At the highest rank, hot rows and candidates that any part needed."""
    sketches = [load_sketch(part) for part in parts]
    models = parts[0].about.models
    try:
        drafter = load_pair(models.target, models.draft, options).drafter
        if drafter is None or drafter.algorithm != models.algorithm:
            raise RdkError("only an engine can run this drafter")
        sketches[0][1].check(drafter.output.weight, f"the sketch in {parts[0].path}")
    except RdkError as error:
        size, dim = len(sketches[0][1].marks), len(sketches[0][1].probes)
        costs = [sketch_bytes(size, dim, *astuple(fitted.settings)) for fitted, _ in sketches]
        kept = costs.index(max(costs))
        message = f"keeping the sketch of {parts[kept].path}, as there are no weights to refit on"
        warnings.warn(f"{message}: {error}", RdkWarning, stacklevel=3)
        shutil.copyfile(parts[kept].path / bundle.SKETCH, folder / bundle.SKETCH)
        return sketches[kept][0].settings
    rank, hot, candidates = map(max, zip(*(astuple(f.settings) for f, _ in sketches), strict=True))
    output = drafter.output
    sketch = SketchFitter(output.weight, statistics.drafter).fit(rank)
    fitted = Fitted(sketch, hot_order(statistics, output)[:hot], candidates)
    save_sketch(folder, output, fitted)
    return fitted.settings
