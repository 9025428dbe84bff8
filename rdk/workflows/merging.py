"""`rdk merge`: one bundle from the statistics of several."""

import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from rdk import bundle
from rdk.bundle import Bundle, open_bundle, origin_of, statistics_of, vocabulary_of
from rdk.errors import RdkError, RdkWarning
from rdk.files import StrPath
from rdk.heads.sketch.fit import SketchFitter
from rdk.heads.sketch.storage import Fitted, load_sketch, save_sketch
from rdk.maps.select import map_size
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
    first, vocabulary = parts[0], vocabulary_of(parts[0])
    size = map_size(size or first.manifest["settings"]["size"], vocabulary)
    with_head = [part for part in parts if part.manifest["sketch"]]
    # The costliest setting that any part needed is the one that serves all their text.
    leader = max(with_head, key=lambda part: list(part.manifest["sketch"].values()), default=first)
    for part in with_head:
        if not load_sketch(part)[1].matches(load_sketch(leader)[1]):
            raise RdkError(f"{part.path} and {leader.path} were built for different drafters")

    statistics = sum(map(statistics_of, parts), Statistics.empty(vocabulary.size))
    sections = {name: leader.manifest[name] for name in ("models", "sketch", "shaping")}
    sections["affinity"] = next(filter(None, (part.manifest["affinity"] for part in parts)), None)
    sections["data"] = {
        "sources": [str(part.path) for part in parts],
        "weights": [],
        **{
            name: sum(part.manifest["data"][name] for part in parts)
            for name in ("tokens", "skipped")
        },
    }
    with workspace(out) as work:
        write_maps(work.staging, statistics, vocabulary, size)
        if with_head:
            _refit(
                work.staging, leader, statistics, Loading.choose(device, None, trust_remote_code)
            )
        bundle.write_core(work.staging, vocabulary, statistics, settings={"size": size}, **sections)
    return open_bundle(out)


def _check(parts: Sequence[Bundle], out: Path) -> None:
    if len(parts) < 2:
        raise RdkError("merging needs at least two bundles")
    if out.resolve() in {part.path.resolve() for part in parts}:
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


def _refit(folder: Path, leader: Bundle, statistics: Statistics, options: Loading) -> None:
    fitted, fingerprint = load_sketch(leader)
    models = leader.manifest["models"]
    try:
        drafter = load_pair(models["target"], models["draft"], options).drafter
        assert drafter is not None
        fingerprint.check(drafter.output.weight, f"the sketch in {leader.path}")
    except RdkError as error:
        message = (
            f"keeping the sketch of {leader.path}, as there are no weights to refit on: {error}"
        )
        warnings.warn(message, RdkWarning, stacklevel=3)
        shutil.copyfile(leader.path / bundle.SKETCH, folder / bundle.SKETCH)
        return
    output = drafter.output
    sketch = SketchFitter(output.weight, statistics.drafter).fit(fitted.rank)
    save_sketch(
        folder,
        output,
        Fitted(sketch, hot_order(statistics, output)[: len(fitted.hot)], fitted.candidates),
    )
