"""Paths, and writing so that a failure loses nothing and other accounts read nothing private."""

import errno
import hashlib
import os
import secrets
import shutil
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path

from rdk.errors import RdkError

StrPath = str | os.PathLike[str]
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def require_file(path: Path) -> None:
    if not path.is_file():
        raise RdkError(f"{path} is not a file" if path.exists() else f"{path} does not exist")


def real_path(path: StrPath) -> Path:
    """With every link followed. Unlike `Path.resolve`, a loop of links is an `OSError`."""
    with suppress(FileNotFoundError):
        os.stat(path)
    return Path(os.path.realpath(path))


def check_writable(path: Path) -> None:
    """So that a file which cannot be written is found out before the work, and not after it."""
    real = real_path(path)
    if real.exists() and not real.is_file():
        raise RdkError(f"{path} is a {'folder' if real.is_dir() else 'device'}: name a file")
    folder = next(parent for parent in real.parents if parent.exists())
    if not os.access(folder, os.W_OK):
        raise RdkError(f"cannot write {path}: {folder} is read-only")


def file_digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def make_private(path: Path) -> None:
    """Take from other accounts whatever they may do with a file or a folder that exists."""
    if (mode := stat.S_IMODE(path.stat().st_mode)) & _OTHERS:
        path.chmod(mode & ~_OTHERS)


def make_private_folder(path: Path) -> None:
    """A folder that holds something keeps its mode, as others may rely on what is in it."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if not any(path.iterdir()):
        with suppress(PermissionError):  # another account's volume: the files are private anyway
            make_private(path)


def save_bytes(content: bytes, path: Path, *, private: bool = False) -> None:
    """`path` is the old file or the whole new one, whatever happens.

    A `private` file is its owner's alone from the first byte, and so is a folder made for it.
    """
    check_writable(path)
    path = real_path(path)
    path.parent.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
    mode = 0o600 if private or path.exists() else 0o666  # until it gets the old file's
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(scratch, "xb", opener=partial(os.open, mode=mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        replace_file(path, scratch, private)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


def replace_file(path: Path, new: Path, private: bool = False) -> None:
    """Move `new` to `path`, which keeps its mode and, where that is allowed, its owner.

    A `private` file keeps neither: it is its writer's alone.
    """
    with suppress(FileNotFoundError, PermissionError):
        if not private:
            old = path.stat()
            shutil.copymode(path, new)
            os.chown(new, old.st_uid, old.st_gid)
    try:
        new.replace(path)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        if private:
            make_private(path)
        shutil.copyfile(new, path)  # a file that is mounted, as by `docker -v`, stays in its place
        new.unlink()


def model_reference(model: StrPath) -> str:
    """A hub name, or a folder's path that still holds from another working directory."""
    return os.path.abspath(model) if os.path.isdir(model) else os.fspath(model)
