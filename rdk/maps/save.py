"""A token map as each engine reads it. docs/maps.md lists the formats."""

import io
import json
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rdk.arguments import one_of
from rdk.errors import RdkError, RdkWarning
from rdk.maps import FORMATS
from rdk.tensor_files import pt_bytes, safetensors_bytes

# The formats that a file's suffix allows, the usual one first. Any other suffix allows all.
_TORCH = ("sglang", "d2t", "trtllm", "modelopt")
_BY_SUFFIX = {
    **dict.fromkeys([".pt", ".pth", ".bin"], _TORCH),
    **dict.fromkeys([".txt", ".csv", ".tsv"], ("txt",)),
    **dict.fromkeys([".gguf", ".npz", ".jsonl", ".yaml", ".yml", ".parquet", ".pkl", ".gz"], ()),
    ".json": ("json",),
    ".npy": ("speculators",),
    ".safetensors": ("d2t", "trtllm"),
}


def choose_format(name: str | None, out: Path) -> str:
    """The named format, or else the one that the file's name implies. The two must agree."""
    allowed = _BY_SUFFIX.get(out.suffix.lower(), FORMATS)
    if name is not None:
        one_of(FORMATS, "format", name)
    if not allowed:
        raise RdkError(f"RDK writes no {out.suffix} files: end --out in .pt, .json or .txt")
    if name not in (None, *allowed):
        raise RdkError(
            f"{out.name} would not hold what its name says: a {out.suffix} file takes the format "
            f"{' or '.join(allowed)}, not {name}"
        )
    return name or allowed[0]


def check_holds_torch(out: Path) -> None:
    if _TORCH[0] not in _BY_SUFFIX.get(out.suffix.lower(), _TORCH):
        raise RdkError(f"{out.name} would not hold what its name says: end --out in .pt")


def warn_of_name(out: Path, format: str) -> None:
    """Only its name tells a tool whether a bare vector holds ids or offsets."""
    if format in ("sglang", "json", "txt") and ("d2t" in out.stem or "t2d" in out.stem):
        message = (
            f"{out.name} is named as a file of offsets is, but gets a list of absolute ids: "
            "--format d2t or --format modelopt writes offsets"
        )
    elif format == "modelopt" and out.stem != "d2t":
        message = f"{out.name} gets bare offsets, which may be taken for ids: name it d2t.pt"
    else:
        return
    warnings.warn(message, RdkWarning, stacklevel=4)


def in_order_of(format: str, ids: list[int], as_rows: bool) -> list[int]:
    """A mask picks a head's rows in ascending order. Offsets alone can keep a trained head's."""
    return (
        sorted(ids)
        if format in ("d2t", "speculators") or (format == "trtllm" and not as_rows)
        else ids
    )


def _speculators_files(out: Path) -> list[Path]:
    """speculators reads two files: `out` is their folder, or the first of them."""
    if out.suffix.lower() != ".npy":
        return [out / "d2t.npy", out / "t2d.npy"]
    if "d2t" not in out.name:
        raise RdkError(f"speculators reads d2t.npy and t2d.npy: name their folder, not {out}")
    return [out, out.with_name(out.name.replace("d2t", "t2d"))]


def map_files(ids: list[int], out: Path, format: str, vocab_size: int | None) -> dict[Path, bytes]:
    """The content of each file that the format has. `ids` are in the format's order."""
    named = safetensors_bytes if out.suffix.lower() == ".safetensors" else pt_bytes
    if format == "sglang":
        return {out: pt_bytes(ids)}
    if format == "json":
        return {out: json.dumps(ids).encode() + b"\n"}
    if format == "txt":
        return {out: "".join(f"{token}\n" for token in ids).encode()}
    offsets = torch.tensor(ids) - torch.arange(len(ids))
    if format == "trtllm":
        return {out: named({"d2t": offsets.int()})}
    if format == "modelopt":
        return {out: pt_bytes(offsets)}
    if vocab_size is None:
        raise RdkError(
            f"the {format} format has a t2d as long as the vocabulary: give --vocab-size"
        )
    mask = torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, torch.tensor(ids), True)
    if format == "d2t":
        return {out: named({"d2t": offsets, "t2d": mask})}
    return dict(zip(_speculators_files(out), map(_npy_bytes, (offsets, mask)), strict=True))


def _npy_bytes(tensor: Tensor) -> bytes:
    np.save(content := io.BytesIO(), tensor.numpy())
    return content.getvalue()
