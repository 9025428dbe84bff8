"""A long run's hold on its --out: one run at a time, and an earlier bundle stays whole."""

import os
import shutil
import warnings
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from rdk.errors import RdkError, RdkWarning
from rdk.files import StrPath, make_private, make_private_folder, real_path
from rdk.ranks import Ranks
from rdk.store.bundle import (
    FILES,
    INCOMING,
    NO_CONTENT,
    SKETCH,
    WORK,
    check_replaceable,
    take_incoming,
)


@dataclass(frozen=True)
class Workspace:
    """A hidden folder. It outlives a failed run only if it holds a checkpoint."""

    root: Path
    ranks: Ranks

    @property
    def staging(self) -> Path:
        """Rank 0 fills this folder, whose files then go to --out."""
        return self.root / "bundle"

    @property
    def checkpoint(self) -> Path:
        return self.root / f"checkpoint-{self.ranks.rank}-of-{self.ranks.size}.safetensors"


@contextmanager
def workspace(
    out: StrPath,
    ranks: Ranks | None = None,
    writes: Collection[str] = FILES,
    *,
    force: bool = False,
    private: bool = False,
) -> Iterator[Workspace]:
    """`writes` names the files that the run may make. A `private` bundle is its owner's alone."""
    path, ranks = real_path(out), ranks or Ranks()
    # Inside a folder that exists: it may be a volume, in a parent that cannot be written.
    root = path / WORK if path.is_dir() else path.with_name(f".{path.name}{WORK}")
    work = Workspace(root, ranks)
    if ranks.rank:
        ranks.meet()
        make_private_folder(work.root)  # for a rank on another machine
        yield work
        ranks.meet()
        work.checkpoint.unlink(missing_ok=True)
        return

    if SKETCH in check_replaceable(path, writes, force) and SKETCH not in writes:
        message = f"{path} has a sketch head, and the bundle that replaces it will have none"
        warnings.warn(message, RdkWarning, stacklevel=3)
    with _lock(work.root, out):
        _clear(work.root)
        work.staging.mkdir(0o700 if private else 0o777)
        try:
            ranks.meet()
            yield work
            check_replaceable(path, writes, force)  # again, as hours may have passed
            if private and path.exists() and set(os.listdir(path)) <= FILES | NO_CONTENT:
                with suppress(PermissionError):  # another account's: the files are private anyway
                    make_private(path)
            work.staging.rename(path / INCOMING if path.exists() else path)
            take_incoming(path)
        except BaseException:
            if not _clear(work.root) and ranks.size == 1:
                shutil.rmtree(work.root)
            raise
        shutil.rmtree(work.root)
    ranks.meet()


def _lock(folder: Path, out: StrPath) -> AbstractContextManager[object]:
    """The system drops the lock with the process, so a killed run leaves none behind."""
    make_private_folder(folder)
    try:
        return FileLock(folder / "lock").acquire(blocking=False)
    except Timeout as error:
        raise RdkError(f"another run is writing {out}: wait for it, or name another") from error


def _clear(folder: Path) -> bool:
    """Remove all but the lock and the checkpoints, and tell whether there are any of those."""
    shutil.rmtree(folder / "bundle", ignore_errors=True)
    for partial in folder.glob(".*.partial"):
        partial.unlink(missing_ok=True)
    return any(folder.glob("checkpoint-*"))
