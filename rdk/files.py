"""Paths, and writing so that a failure loses nothing."""

import errno
import hashlib
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from rdk.errors import RdkError

StrPath = str | os.PathLike[str]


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


def save_bytes(content: bytes, path: Path) -> None:
    """`path` is the old file or the whole new one, whatever happens."""
    check_writable(path)
    path = real_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        replace_file(path, scratch)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


def replace_file(path: Path, new: Path) -> None:
    """Move `new` to `path`, which keeps its mode and, where that is allowed, its owner."""
    with suppress(FileNotFoundError, PermissionError):
        old = path.stat()
        shutil.copymode(path, new)
        os.chown(new, old.st_uid, old.st_gid)
    try:
        new.replace(path)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        shutil.copyfile(new, path)  # a file that is mounted, as by `docker -v`, stays in its place
        new.unlink()


def model_reference(model: StrPath) -> str:
    """A hub name, or a folder's path that still holds from another working directory."""
    return os.path.abspath(model) if os.path.isdir(model) else os.fspath(model)
