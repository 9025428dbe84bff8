"""A bundle's tensors: reading each, and writing all."""

from pathlib import Path

from msgspec.structs import replace

from rdk.errors import RdkError
from rdk.files import file_digest
from rdk.maps.probs import probabilities
from rdk.maps.select import rankings, select, warn_if_filled
from rdk.stats.statistics import Statistics
from rdk.store.bundle import MAPS, PROBS, RESTORED, SKETCH, STATISTICS, VARIANCE, Bundle
from rdk.store.manifest import MANIFEST, Manifest, SketchSettings, write_json
from rdk.store.overwrite import BLANK_SEAL
from rdk.store.sketch_file import StoredSketch
from rdk.tensor_files import load_tensors, save_pt, save_tensors


def statistics_of(bundle: Bundle) -> Statistics:
    tensors = load_tensors(bundle.file(STATISTICS))
    if len(tensors.get("counts", ())) != bundle.about.vocabulary.size:
        raise RdkError(f"{bundle.path / STATISTICS} does not belong to this bundle")
    return Statistics.from_tensors(tensors)


def sketch_of(bundle: Bundle) -> StoredSketch:
    if bundle.about.sketch is None:
        raise RdkError(f"{bundle.path} has no sketch head: run `rdk build` with --draft")
    return StoredSketch.load(bundle.file(SKETCH))


def restored_of(bundle: Bundle) -> StoredSketch | None:
    return StoredSketch.load(bundle.file(RESTORED)) if RESTORED in bundle.about.files else None


def write_bundle(
    folder: Path,
    about: Manifest,
    statistics: Statistics,
    sketch: StoredSketch | None = None,
    restored: StoredSketch | None = None,
) -> None:
    """With every map that these statistics allow. The manifest comes last, and lists the rest."""
    private = about.traffic
    warn_if_filled(statistics.counts, about.settings.size, "frequency map")
    for by in rankings(statistics):
        ids = select(statistics, about.vocabulary, by, about.settings.size)
        save_pt(ids, folder / MAPS[by], private=private)
    if statistics.target.count:
        save_pt(probabilities(statistics, about.vocabulary), folder / PROBS, private=private)
        save_pt(statistics.target.variance.float(), folder / VARIANCE, private=private)
    if sketch:
        sketch.save(folder / SKETCH, private=private)
        about = replace(about, sketch=SketchSettings(*sketch.fitted.setting))
    if restored:
        restored.save(folder / RESTORED, private=private)
    save_tensors(statistics.to_tensors(), folder / STATISTICS, private=private)
    files = {file.name: file_digest(file) for file in sorted(folder.iterdir())}
    write_json(replace(about, files=files, seal=BLANK_SEAL), folder / MANIFEST, private=private)
