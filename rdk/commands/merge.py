"""`rdk merge`: one bundle from the statistics of several."""

import warnings
from collections.abc import Sequence
from itertools import combinations

import torch

from rdk.drafters.kinds import kind_named
from rdk.drafters.pair import load_pair
from rdk.errors import RdkError, RdkWarning
from rdk.files import StrPath, real_path
from rdk.heads.sketch.fit import FittedSketch, SketchFitter
from rdk.heads.sketch.tune import hot_order
from rdk.maps.select import map_size
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource
from rdk.stats.statistics import Statistics
from rdk.store.bundle import COUNTED, Bundle, open_bundle
from rdk.store.contents import restored_of, sketch_of, statistics_of, write_bundle
from rdk.store.manifest import SOME_TARGET, Manifest, Settings, Text, differ
from rdk.store.origin import Origin
from rdk.store.sketch_file import StoredSketch
from rdk.store.workspace import workspace


@torch.no_grad()
def merge(
    bundles: Sequence[StrPath],
    out: StrPath,
    *,
    size: int | str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    force: bool = False,
) -> Bundle:
    """Add the bundles' statistics, cut the maps anew, and refit the sketch if any has one."""
    parts = [open_bundle(path) for path in bundles]
    _check(parts, out)
    named = sorted(parts, key=lambda part: part.about.models.target == SOME_TARGET)  # those first
    with_head = [(part, sketch_of(part)) for part in named if part.about.sketch]
    for one, other in combinations(with_head, 2):
        _check_drafters(*one, *other)
    abouts = [part.about for part in parts]
    leader, vocabulary = (with_head[0][0] if with_head else named[0]).about, abouts[0].vocabulary
    tokens, skipped = (sum(getattr(a.data, name) for a in abouts) for name in ("tokens", "skipped"))
    # A dozen numbers need little text, and the lessons are not kept: take the largest part's.
    boosted = [part for part in parts if part.about.boost]
    teacher = max(boosted, key=lambda part: part.about.data.tokens, default=None)
    about = Manifest(
        traffic=any(a.traffic for a in abouts),
        models=leader.models,
        serving=leader.serving,
        data=Text([str(part.path) for part in parts], [], tokens, skipped),
        settings=Settings(map_size(size or abouts[0].settings.size, vocabulary)),
        boost=teacher.about.boost if teacher else None,
        affinity=next((a.affinity for a in abouts if a.affinity), None),
        shaping=leader.shaping,
        draft_marks=next((a.draft_marks for a in abouts if a.draft_marks), {}),
        vocabulary=vocabulary,
    )
    statistics = sum(map(statistics_of, parts), Statistics.empty(vocabulary.size))
    writes = COUNTED.union(*(a.files for a in abouts))
    with workspace(out, writes=writes, force=force, private=about.traffic) as work:
        source = ModelSource(leader.models.target, trust_remote_code)
        options = LoadOptions.choose(device)
        sketch = _refit(with_head, statistics, source, options) if with_head else None
        write_bundle(
            work.staging, about, statistics, sketch, restored_of(teacher) if teacher else None
        )
    return open_bundle(out)


def _check(parts: Sequence[Bundle], out: StrPath) -> None:
    if len(parts) < 2:
        raise RdkError("merging needs at least two bundles")
    if real_path(out) in map(real_path, parts):
        raise RdkError(f"will not overwrite {out}: it is part of the input")
    first = parts[0].about
    for part in parts[1:]:
        Origin.of(part.about).check(part.path, first.models.target, first.vocabulary)
        if (size := part.about.vocabulary.size) != first.vocabulary.size:
            raise RdkError(f"{part.path} has a vocab_size of {size:,}, unlike {parts[0].path}")
    if len(targets := sorted({part.about.models.target for part in parts} - {SOME_TARGET})) > 1:
        warnings.warn(f"merging statistics of {' and '.join(targets)}", RdkWarning, stacklevel=3)


def _check_drafters(one: Bundle, its: StoredSketch, other: Bundle, others: StoredSketch) -> None:
    ours, theirs = one.about, other.about
    if (
        ours.models.algorithm != theirs.models.algorithm
        or differ(ours.draft_marks, theirs.draft_marks)
        or not its.fingerprint.matches(others.fingerprint)
    ):
        raise RdkError(f"{one.path} and {other.path} were built for different drafters")
    if ours.models.draft != theirs.models.draft and not (ours.draft_marks and theirs.draft_marks):
        message = f"cannot tell whether {ours.models.draft} and {theirs.models.draft} are the same"
        warnings.warn(message, RdkWarning, stacklevel=3)


def _refit(
    parts: Sequence[tuple[Bundle, StoredSketch]],
    statistics: Statistics,
    source: ModelSource,
    options: LoadOptions,
) -> StoredSketch:
    """At the highest rank, hot rows and candidates that any part needed."""
    (first, stored), models = parts[0], parts[0][0].about.models
    try:
        runs = kind_named(models.algorithm).where
        if not (runs and (drafter := load_pair(source, models.draft, options).drafter)):
            raise RdkError("only an engine can run this drafter")
        stored.fingerprint.check(output := drafter.output, f"the sketch in {first.path}")
    except RdkError as error:
        shape = len(stored.fingerprint.marks), len(stored.fingerprint.probes)
        kept, stored = max(parts, key=lambda part: part[1].fitted.setting.bytes(*shape))
        message = f"keeping the sketch of {kept.path}, as there are no weights to refit on: {error}"
        warnings.warn(message, RdkWarning, stacklevel=3)
        return stored
    rank, hot, candidates = map(max, zip(*(own.fitted.setting for _, own in parts), strict=True))
    sketch = SketchFitter(output, statistics.drafter).fit(rank)
    fitted = FittedSketch(sketch, hot_order(statistics, output)[:hot], candidates)
    return StoredSketch.of(fitted, output)
