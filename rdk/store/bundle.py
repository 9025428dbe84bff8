"""The folder that `rdk build` and `rdk count` write. docs/bundle.md describes it."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from rdk.errors import RdkError
from rdk.files import StrPath, file_digest, real_path, replace_file, require_file
from rdk.store.hub import is_repo, located
from rdk.store.manifest import MANIFEST, Manifest, read_json
from rdk.store.overwrite import check_overwrite, refusal

STATISTICS = "statistics.safetensors"
SKETCH = "sketch.safetensors"
RESTORED = "restored.safetensors"
PROBS = "target-probs.pt"
VARIANCE = "target-var.pt"
MAPS = {
    "freq": "indices_to_keep_by_tokenizer_freq.pt",
    "var": "indices_to_keep_by_target_var.pt",
    "blend": "indices_to_keep_recommended.pt",
}
COUNTED = frozenset({MANIFEST, STATISTICS, MAPS["freq"], MAPS["blend"]})  # counts alone give these
FROM_TARGET = frozenset({MAPS["var"], PROBS, VARIANCE})  # its probabilities give these
FILES: frozenset[str] = COUNTED | FROM_TARGET | {SKETCH, RESTORED}
WORK = ".rdk-work"  # of a run that is under way, or was interrupted
INCOMING = ".rdk-incoming"  # a whole new bundle, on its way into the folder that holds this
NO_CONTENT = frozenset({WORK, "lost+found"})  # a folder with only these counts as empty


@dataclass(frozen=True)
class Bundle:
    """An opened bundle. `manifest` is its manifest.json."""

    path: Path
    manifest: dict[str, Any]
    repo: str | None = None  # if it is on the hub; `path` is then the copy on this machine

    def __fspath__(self) -> str:
        return str(self.path)

    @cached_property
    def about(self) -> Manifest:
        """The manifest, typed."""
        return msgspec.convert(self.manifest, Manifest)

    @property
    def reference(self) -> str:
        """How a command names it, from any working directory."""
        return self.repo or str(real_path(self.path))

    @property
    def digest(self) -> str:
        """A SHA-256 of its heads and maps, which a pushed copy keeps."""
        files = {name: digest for name, digest in self.about.files.items() if name != STATISTICS}
        fitted = [files, self.manifest.get("boost"), self.manifest.get("affinity")]
        return hashlib.sha256(json.dumps(fitted, sort_keys=True).encode()).hexdigest()

    @property
    def has_statistics(self) -> bool:
        return STATISTICS in self.about.files

    def file(self, name: str) -> Path:
        """One of the bundle's files, once it is known to be as it was written."""
        if name == STATISTICS and not self.has_statistics:
            raise RdkError(
                f"this needs the statistics, and {self.repo or self.path} was pushed without them: "
                "use the folder that it was built in, or have it pushed with --statistics"
            )
        if name not in self.about.files:
            raise RdkError(f"{self.path} was built with no {name}")
        require_file(path := self.path / name)
        if file_digest(path) != self.about.files[name]:
            raise RdkError(f"{path} is truncated or damaged, or was changed after it was built")
        return path


def open_bundle(path: StrPath) -> Bundle:
    """A folder, or OWNER/NAME[@REVISION] on the hub. So too wherever a bundle is named."""
    if isinstance(path, Bundle) and path.repo:
        return path
    return read_bundle(located(path), os.fspath(path) if is_repo(path) else None)


def read_bundle(path: Path, repo: str | None = None) -> Bundle:
    """Never asks the hub."""
    if not real_path(path).is_dir():
        raise RdkError(f"{path} {'is not a bundle folder' if path.exists() else 'does not exist'}")
    take_incoming(path)
    if not (path / MANIFEST).is_file():
        raise RdkError(f"{path} is not a bundle: it has no {MANIFEST}")
    about = read_json(path / MANIFEST, Manifest)
    manifest = json.loads((path / MANIFEST).read_bytes())
    if manifest.setdefault("traffic", _may_be_traffic(about)) and about.reach:
        manifest["reach"]["commonest"] = []  # 0.1 listed tokens of the answers
    return Bundle(path, manifest, repo)


def _may_be_traffic(about: Manifest) -> bool:
    """For a manifest that does not say. A merge's does not tell what its parts were built from,
    but a record always gives a sketch."""
    if about.settings.engine is not msgspec.UNSET:
        return bool(about.data.sources)  # the built-in prompts have no name
    is_merge = about.settings.tokens is msgspec.UNSET
    return is_merge and about.sketch is not None


def take_incoming(folder: Path) -> None:
    """Move a new bundle's files into place. Whoever finds this half done can finish it.

    The folder itself stays, so it may be mounted or be in use, and keeps all that is not RDK's.
    """
    incoming = folder / INCOMING
    with suppress(FileNotFoundError):  # there is none, or another process has just finished
        new = read_json(incoming / MANIFEST, Manifest)
        with suppress(FileNotFoundError, RdkError):  # no bundle was there
            old = read_json(folder / MANIFEST, Manifest)
            for name in FILES.intersection(old.files).difference(new.files):
                (folder / name).unlink(missing_ok=True)
        for name in [*new.files, MANIFEST]:
            with suppress(FileNotFoundError):
                replace_file(folder / name, incoming / name, new.traffic)
        shutil.rmtree(incoming, ignore_errors=True)


def verify(bundle: Bundle) -> None:
    """Refuse a bundle whose files are not the ones that its manifest lists."""
    for name in bundle.about.files:
        bundle.file(name)


def check_replaceable(
    out: StrPath, writes: Collection[str] = (), force: bool = False
) -> Collection[str]:
    """Whether a run may write these files there. Returns those of the bundle that it replaces."""
    path, old = real_path(out), None
    if path.exists() and not path.is_dir():
        raise RdkError(f"will not overwrite {path}: it is not a bundle folder")
    if path.exists() and set(os.listdir(path)) - NO_CONTENT:
        try:
            old = read_bundle(path).about
        except RdkError as error:
            if not force:
                raise refusal(path, str(error)) from error
    digests = old.files if old else {}
    check_overwrite(path / MANIFEST, force or not (old and old.seal))  # 0.1 sealed none
    for name in sorted({*writes, *FILES.intersection(digests)} - {MANIFEST}):
        if not force and name not in digests and os.path.lexists(path / name):
            raise refusal(path / name, "it is no part of the bundle")
        check_overwrite(path / name, force, digests.get(name))
    return digests
