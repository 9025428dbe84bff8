"""A long run's hold on its --out: one run at a time, and an earlier bundle stays whole."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rdk.bundle import FILES, open_bundle
from rdk.errors import RdkError
from rdk.files import StrPath, replace_folder
from rdk.workflows.ranks import Ranks


@dataclass(frozen=True)
class Workspace:
    """A hidden folder beside --out. It outlives a failed run only if it holds a checkpoint."""

    root: Path
    ranks: Ranks

    @property
    def staging(self) -> Path:
        """Rank 0 fills this folder, which becomes --out in one step."""
        return self.root / "bundle"

    @property
    def checkpoint(self) -> Path:
        return self.root / f"checkpoint-{self.ranks.rank}-of-{self.ranks.size}.safetensors"


@contextmanager
def workspace(out: StrPath, ranks: Ranks | None = None) -> Iterator[Workspace]:
    path, ranks = Path(out).resolve(), ranks or Ranks()
    work = Workspace(path.with_name(f".{path.name}.rdk-work"), ranks)
    if ranks.rank:
        ranks.meet()
        work.root.mkdir(parents=True, exist_ok=True)  # for a rank on another machine
        yield work
        ranks.meet()
        work.checkpoint.unlink(missing_ok=True)
        return

    _check_replaceable(path)
    with _locked(work.root, out):
        _clear(work.root)
        work.staging.mkdir()
        try:
            ranks.meet()
            yield work
            replace_folder(path, work.staging, FILES)
        except BaseException:
            if not _clear(work.root) and ranks.size == 1:
                shutil.rmtree(work.root)
            raise
        shutil.rmtree(work.root)
    ranks.meet()


def _check_replaceable(path: Path) -> None:
    if path == Path.cwd() or os.path.ismount(path):
        raise RdkError(
            f"{path} is the current folder or a mount point, which cannot be replaced in one "
            "step: name a folder inside it"
        )
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        try:
            open_bundle(path)
        except RdkError as error:
            raise RdkError(f"will not overwrite {path}: {error}") from error


@contextmanager
def _locked(folder: Path, out: StrPath) -> Iterator[None]:
    """The system drops the lock with the process, so a killed run leaves none behind."""
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder / "lock", os.O_CREAT | os.O_RDWR)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that ended just now may have removed the file that was locked.
            if not os.path.samestat(os.fstat(handle), os.stat(folder / "lock")):
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError) as error:
            raise RdkError(f"another run is writing {out}: wait for it, or name another") from error
        yield
    finally:
        os.close(handle)


def _clear(folder: Path) -> bool:
    """Remove all but the lock and the checkpoints, and tell whether there are any of those."""
    shutil.rmtree(folder / "bundle", ignore_errors=True)
    for partial in folder.glob(".*.partial"):
        partial.unlink(missing_ok=True)
    return any(folder.glob("checkpoint-*"))
