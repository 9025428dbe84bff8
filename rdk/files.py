"""Reading tensors without running code, and writing so that a failure loses nothing."""

import errno
import hashlib
import io
import os
import secrets
import shutil
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from rdk.errors import RdkError, first_line

StrPath = str | os.PathLike[str]

_DIGEST = "xxh3_128"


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


def load_pt(path: Path) -> object:
    require_file(path)
    try:
        if zipfile.is_zipfile(path):  # torch writes checksums, and does not read them
            with zipfile.ZipFile(path) as archive:
                if (member := archive.testzip()) and archive.getinfo(member).CRC:
                    raise RdkError(f"{path} is damaged: its content does not match its checksum")
        return torch.load(path, map_location="cpu", weights_only=True)
    except (PermissionError, RdkError):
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
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            digest = (file.metadata() or {}).get(_DIGEST)
    except SafetensorError as error:
        raise RdkError(f"{path} is damaged: {first_line(error)}") from error
    if digest not in (None, _tensors_digest(tensors)):
        raise RdkError(f"{path} is damaged: its content does not match its digest")
    return tensors


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """With a digest of the tensors inside, which `load_tensors` checks."""
    plain = {key: value.cpu().contiguous() for key, value in tensors.items()}
    save_bytes(save(plain, {_DIGEST: _tensors_digest(plain)}), path)


def _tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_128()  # a server waits for this, and SHA-256 takes ten times as long
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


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
