"""Reading and writing tensors. Reading runs no code, and notices damage."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from rdk.errors import RdkError, first_line
from rdk.files import require_file, save_bytes

_DIGEST = "xxh3_128"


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


def save_pt(content: object, path: Path, *, private: bool = False) -> None:
    save_bytes(pt_bytes(content), path, private=private)


def pt_bytes(content: object) -> bytes:
    # Through memory: torch would report a full disk as a RuntimeError about its archive.
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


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


def save_tensors(tensors: Mapping[str, Tensor], path: Path, *, private: bool = False) -> None:
    save_bytes(safetensors_bytes(tensors), path, private=private)


def safetensors_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    """With a digest of the tensors inside, which `load_tensors` checks."""
    plain = {key: value.cpu().contiguous() for key, value in tensors.items()}
    return save(plain, {_DIGEST: _tensors_digest(plain)})


def _tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_128()  # a server waits for this, and SHA-256 takes ten times as long
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
