"""The folder that `rdk build` and `rdk count` write. docs/bundle.md describes it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rdk import __version__
from rdk.errors import RdkError, first_line
from rdk.files import StrPath, load_tensors, replacing_folder, save_bytes, save_tensors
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


@dataclass(frozen=True)
class Bundle:
    """An opened bundle. `manifest` is its manifest.json."""

    path: Path
    manifest: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path)


def open_bundle(path: StrPath) -> Bundle:
    path = Path(path)
    if not path.is_dir():
        raise RdkError(f"{path} is not a bundle folder" if path.exists() else f"{path} does not exist")
    if not (path / MANIFEST).is_file():
        raise RdkError(f"{path} is not a bundle: it has no {MANIFEST}")
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise RdkError(
                f"{path} is a bundle of format {manifest['format']}, and this RDK reads formats "
                f"up to {FORMAT}: upgrade rdk-draft"
            )
        bundle = Bundle(path, manifest)
        vocabulary_of(bundle)
    except RdkError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise RdkError(f"{path / MANIFEST} is not a bundle's manifest: {first_line(error)}") from error
    return bundle


def vocabulary_of(bundle: Bundle) -> Vocabulary:
    return Vocabulary(**bundle.manifest["vocabulary"])


def statistics_of(bundle: Bundle) -> Statistics:
    tensors = load_tensors(bundle.path / STATISTICS)
    if len(tensors.get("counts", ())) != vocabulary_of(bundle).size:
        raise RdkError(f"{bundle.path / STATISTICS} does not belong to this bundle")
    return Statistics.from_tensors(tensors)


@contextmanager
def new_bundle(out: Path) -> Iterator[Path]:
    """A folder to fill. It becomes `out` in one step, in place of any earlier bundle."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        try:
            open_bundle(out)
        except RdkError as error:
            raise RdkError(f"will not overwrite {out}: {error}") from error
    with replacing_folder(out, FILES) as folder:
        yield folder


def write_core(
    folder: Path, vocabulary: Vocabulary, statistics: Statistics, **sections: object
) -> None:
    """What every bundle has: the statistics and the manifest."""
    save_tensors(statistics.to_tensors(), folder / STATISTICS)
    manifest = {"format": FORMAT, "rdk": __version__, **sections, "vocabulary": asdict(vocabulary)}
    save_bytes(json.dumps(manifest, indent=2, allow_nan=False).encode() + b"\n", folder / MANIFEST)
