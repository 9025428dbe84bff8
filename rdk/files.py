"""Reading tensors without running code, and writing so that a failure loses nothing."""

import ctypes
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from rdk.errors import RdkError, first_line

StrPath = str | os.PathLike[str]


def require_file(path: Path) -> None:
    if not path.is_file():
        raise RdkError(f"{path} is not a file" if path.exists() else f"{path} does not exist")


def load_pt(path: Path) -> object:
    require_file(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # the unpickler raises whatever a damaged byte leads to
        raise RdkError(
            f"{path} is not a .pt file of plain tensors or numbers: it is cut short, of another "
            "format, or holds Python objects"
        ) from error


def load_vector(path: Path) -> Tensor:
    """A .pt file's one-dimensional tensor or list, not empty and all finite."""
    content = load_pt(path)
    if isinstance(content, list | tuple) and all(isinstance(x, int | float) for x in content):
        whole = all(isinstance(x, int) for x in content)
        content = torch.tensor(content, dtype=torch.long if whole else torch.float64)
    if not isinstance(content, Tensor):
        raise RdkError(f"{path} holds a {type(content).__name__}, not a vector of numbers")
    if content.ndim != 1 or not len(content):
        raise RdkError(f"{path} holds a tensor of shape {list(content.shape)}, not a vector")
    if not content.isfinite().all():
        raise RdkError(f"{path} holds NaN or infinite values")
    return content.detach()


def save_pt(content: object, path: Path) -> None:
    with _replacing_file(path) as scratch, scratch.open("wb") as file:
        torch.save(content, file)


def load_tensors(path: Path) -> dict[str, Tensor]:
    require_file(path)
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise RdkError(f"{path} is damaged: {first_line(error)}") from error


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_bytes(save({key: value.cpu().contiguous() for key, value in tensors.items()}), path)


def save_bytes(content: bytes, path: Path) -> None:
    with _replacing_file(path) as scratch:
        scratch.write_bytes(content)


@contextmanager
def _replacing_file(path: Path) -> Iterator[Path]:
    if path.is_dir():
        raise RdkError(f"{path} is a folder: name a file")
    path = path.resolve()
    scratch = _scratch_beside(path)
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path, owned: frozenset[str]) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `path`, whole, if the block succeeds.

    Of what `path` held, the names in `owned` are dropped and the rest is carried over.
    """
    path = path.resolve()
    if path == Path.cwd() or os.path.ismount(path):
        raise RdkError(
            f"{path} is the current folder or a mount point, which cannot be replaced in one "
            "step: name a folder inside it"
        )
    scratch = _scratch_beside(path)
    scratch.mkdir()
    try:
        yield scratch
    except BaseException:
        shutil.rmtree(scratch)
        raise
    if not path.exists():
        scratch.rename(path)
        return
    _exchange(scratch, path)
    for entry in scratch.iterdir():
        if entry.name not in owned:
            entry.rename(path / entry.name)
    shutil.rmtree(scratch)


def _scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def _exchange(a: Path, b: Path) -> None:
    """Swap two folders: in one step on Linux, where the file system can."""
    at_cwd, rename_exchange = -100, 2
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if renameat2 and renameat2(at_cwd, bytes(a), at_cwd, bytes(b), rename_exchange) == 0:
        return
    aside = _scratch_beside(b)
    b.rename(aside)
    a.rename(b)
    aside.rename(a)
