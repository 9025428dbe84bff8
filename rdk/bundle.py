"""The folder that `rdk build` and `rdk count` write. docs/bundle.md describes it."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from rdk.errors import RdkError
from rdk.files import (
    StrPath,
    file_digest,
    load_tensors,
    real_path,
    replace_file,
    require_file,
    save_tensors,
)
from rdk.manifest import Manifest, read_json, write_json
from rdk.maps.origin import Origin
from rdk.models.vocabulary import Vocabulary
from rdk.stats.statistics import Statistics

MANIFEST = "manifest.json"
STATISTICS = "statistics.safetensors"
SKETCH = "sketch.safetensors"
PROBS = "target-probs.pt"
VARIANCE = "target-var.pt"
MAPS = {
    "freq": "indices_to_keep_by_tokenizer_freq.pt",
    "var": "indices_to_keep_by_target_var.pt",
    "blend": "indices_to_keep_recommended.pt",
}
FILES = frozenset({MANIFEST, STATISTICS, SKETCH, PROBS, VARIANCE, *MAPS.values()})
COUNTED = frozenset({MANIFEST, STATISTICS, MAPS["freq"], MAPS["blend"]})  # from counts alone
INCOMING = ".rdk-incoming"  # a whole new bundle, on its way into the folder that holds this


@dataclass(frozen=True)
class Bundle:
    """An opened bundle. `manifest` is its manifest.json."""

    path: Path
    manifest: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path)

    @cached_property
    def about(self) -> Manifest:
        """The manifest, typed."""
        return msgspec.convert(self.manifest, Manifest)

    def file(self, name: str) -> Path:
        """One of the bundle's files, once it is known to be as it was written."""
        if name not in self.about.files:
            raise RdkError(f"{self.path} was built with no {name}")
        require_file(path := self.path / name)
        if file_digest(path) != self.about.files[name]:
            raise RdkError(f"{path} is truncated or damaged, or was changed after it was built")
        return path


def open_bundle(path: StrPath) -> Bundle:
    """Read a bundle's manifest. Every call that takes a bundle also takes its path."""
    path = Path(path)
    if not real_path(path).is_dir():
        raise RdkError(
            f"{path} is not a bundle folder" if path.exists() else f"{path} does not exist"
        )
    take_incoming(path)
    if not (path / MANIFEST).is_file():
        raise RdkError(f"{path} is not a bundle: it has no {MANIFEST}")
    read_json(path / MANIFEST, Manifest)
    return Bundle(path, json.loads((path / MANIFEST).read_bytes()))


def take_incoming(folder: Path) -> None:
    """Move a new bundle's files into place. Whoever finds this half done can finish it.

    The folder itself stays, so it may be mounted or be in use, and keeps all that is not RDK's.
    """
    incoming = folder / INCOMING
    with suppress(FileNotFoundError):  # there is none, or another process has just finished
        new = read_json(incoming / MANIFEST, Manifest).files
        old = read_json(folder / MANIFEST, Manifest).files if (folder / MANIFEST).exists() else {}
        for name in FILES.intersection(old).difference(new):
            (folder / name).unlink(missing_ok=True)
        for name in [*new, MANIFEST]:
            with suppress(FileNotFoundError):
                replace_file(folder / name, incoming / name)
        shutil.rmtree(incoming, ignore_errors=True)


def vocabulary_of(bundle: Bundle) -> Vocabulary:
    return bundle.about.vocabulary


def statistics_of(bundle: Bundle) -> Statistics:
    tensors = load_tensors(bundle.file(STATISTICS))
    if len(tensors.get("counts", ())) != vocabulary_of(bundle).size:
        raise RdkError(f"{bundle.path / STATISTICS} does not belong to this bundle")
    return Statistics.from_tensors(tensors)


def origin_of(bundle: Bundle) -> Origin:
    vocabulary = vocabulary_of(bundle)
    return Origin(bundle.about.models.target, vocabulary.fingerprint, vocabulary.size)


def verify(bundle: Bundle) -> None:
    """Refuse a bundle whose files are not the ones that its manifest lists."""
    for name in bundle.about.files:
        bundle.file(name)


def write_core(
    folder: Path, vocabulary: Vocabulary, statistics: Statistics, **sections: Any
) -> None:
    """What every bundle has, the statistics and the manifest, once all else is in `folder`."""
    save_tensors(statistics.to_tensors(), folder / STATISTICS)
    files = {file.name: file_digest(file) for file in sorted(folder.iterdir())}
    write_json(Manifest(vocabulary=vocabulary, files=files, **sections), folder / MANIFEST)
