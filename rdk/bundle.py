"""The folder that `rdk build` and `rdk count` write. docs/bundle.md describes it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rdk import __version__
from rdk.errors import RdkError, first_line
from rdk.files import StrPath, load_tensors, require_file, save_bytes, save_tensors
from rdk.logits import Shaping
from rdk.maps.origin import Origin, file_digest
from rdk.models.vocabulary import Vocabulary
from rdk.stats.statistics import Statistics

FORMAT = 1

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
_SECTIONS = {"models", "data", "settings", "sketch", "affinity", "results", "shaping", "files"}


@dataclass(frozen=True)
class Bundle:
    """An opened bundle. `manifest` is its manifest.json."""

    path: Path
    manifest: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path)


def open_bundle(path: StrPath) -> Bundle:
    """Read a bundle's manifest. Every call that takes a bundle also takes its path."""
    path = Path(path)
    if not path.is_dir():
        raise RdkError(
            f"{path} is not a bundle folder" if path.exists() else f"{path} does not exist"
        )
    if not (path / MANIFEST).is_file():
        raise RdkError(f"{path} is not a bundle: it has no {MANIFEST}")
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise RdkError(
                f"{path} is a bundle of format {manifest['format']}, and this RDK reads formats "
                f"up to {FORMAT}: upgrade rdk-draft"
            )
        if missing := _SECTIONS - manifest.keys():
            raise KeyError(min(missing))
        bundle = Bundle(path, manifest)
        vocabulary_of(bundle)
    except RdkError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise RdkError(
            f"{path / MANIFEST} is not a bundle's manifest: {first_line(error)}"
        ) from error
    return bundle


def vocabulary_of(bundle: Bundle) -> Vocabulary:
    return Vocabulary(**bundle.manifest["vocabulary"])


def statistics_of(bundle: Bundle) -> Statistics:
    tensors = load_tensors(bundle.path / STATISTICS)
    if len(tensors.get("counts", ())) != vocabulary_of(bundle).size:
        raise RdkError(f"{bundle.path / STATISTICS} does not belong to this bundle")
    return Statistics.from_tensors(tensors)


def origin_of(bundle: Bundle) -> Origin:
    vocabulary = vocabulary_of(bundle)
    return Origin(bundle.manifest["models"]["target"], vocabulary.fingerprint, vocabulary.size)


def verify(bundle: Bundle) -> None:
    """Refuse a bundle whose files are not the ones that its manifest lists."""
    for name, digest in bundle.manifest["files"].items():
        require_file(bundle.path / name)
        if file_digest(bundle.path / name) != digest:
            raise RdkError(f"{bundle.path / name} is truncated, or was changed after it was built")


def write_core(
    folder: Path, vocabulary: Vocabulary, statistics: Statistics, **sections: object
) -> None:
    """What every bundle has, the statistics and the manifest, once all else is in `folder`."""
    save_tensors(statistics.to_tensors(), folder / STATISTICS)
    manifest = {
        "format": FORMAT,
        "rdk": __version__,
        "sketch": None,
        "affinity": None,
        "results": None,
        "shaping": asdict(Shaping()),
        **sections,
        "files": {file.name: file_digest(file) for file in sorted(folder.iterdir())},
        "vocabulary": asdict(vocabulary),
    }
    save_bytes(json.dumps(manifest, indent=2, allow_nan=False).encode() + b"\n", folder / MANIFEST)
