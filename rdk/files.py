"""Reading tensors without running code, and writing so that a failure loses nothing."""

import ctypes
import io
import os
import secrets
import shutil
from collections.abc import Collection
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
            f"{path} is not a .pt file of plain tensors or numbers: it is truncated, of another "
            "format, or holds Python objects"
        ) from error


def load_vector(path: Path) -> Tensor:
    return as_vector(load_pt(path), path)


def as_vector(content: object, path: Path) -> Tensor:
    """A file's one-dimensional tensor or list, not empty and all finite."""
    if isinstance(content, list | tuple):
        if odd := [x for x in content if not isinstance(x, int | float) or abs(x) >= 2**63]:
            raise RdkError(f"{path} is not a flat list of numbers: it holds {str(odd[0])[:40]!r}")
        kinds = {type(x) for x in content}
        content = torch.tensor(content, dtype=torch.float64 if float in kinds else None)
    if not isinstance(content, Tensor):
        raise RdkError(f"{path} holds a {type(content).__name__}, not a vector of numbers")
    if not content.numel():
        raise RdkError(f"{path} is empty")
    if content.ndim != 1 or content.layout != torch.strided:
        raise RdkError(f"{path} holds a tensor of shape {list(content.shape)}, not a flat one")
    if not content.isfinite().all():
        raise RdkError(f"{path} holds NaN or infinite values")
    return content.detach()


def save_pt(content: object, path: Path) -> None:
    # Through memory: torch would report a full disk as a RuntimeError about its archive.
    torch.save(content, buffer := io.BytesIO())
    save_bytes(buffer.getvalue(), path)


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
    """`path` is the old file or the whole new one, whatever happens."""
    if path.is_dir():
        raise RdkError(f"{path} is a folder: name a file")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


def replace_folder(path: Path, new: Path, owned: Collection[str]) -> None:
    """Put `new` in the place of `path`. What `path` holds beside the `owned` names is kept."""
    if not path.exists():
        new.rename(path)
        return
    for entry in path.iterdir():
        if entry.name in owned:
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, new / entry.name, symlinks=True, copy_function=_link)
        else:
            _link(entry, new / entry.name)
    _exchange(new, path)
    shutil.rmtree(new)


def _link(source: StrPath, target: StrPath) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # not every file system has hard links
        shutil.copy2(source, target, follow_symlinks=False)


def _exchange(a: Path, b: Path) -> None:
    """Swap two folders: in one step on Linux, where the file system can."""
    at_cwd, rename_exchange = -100, 2
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 and renameat2(at_cwd, bytes(a), at_cwd, bytes(b), rename_exchange) == 0:
        return
    aside = b.with_name(f"{b.name}.{secrets.token_hex(4)}.previous")
    b.rename(aside)
    a.rename(b)
    aside.rename(a)


def model_reference(model: StrPath) -> str:
    """A hub name, or a folder's path that still holds from another working directory."""
    return os.path.abspath(model) if os.path.isdir(model) else os.fspath(model)
