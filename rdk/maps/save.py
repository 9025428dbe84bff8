"""Writing a token map for each engine. docs/maps.md lists the formats."""

import io
import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rdk.arguments import one_of
from rdk.errors import RdkError
from rdk.files import save_bytes
from rdk.maps import FORMATS
from rdk.tensor_files import save_pt, save_tensors


def choose_format(name: str | None, out: Path) -> str:
    """The named format, or else the one that the file's name suggests."""
    name = name or {".json": "json", ".txt": "txt"}.get(out.suffix.lower(), "sglang")
    return one_of(FORMATS, "format", name)


def files_of(out: Path, format: str) -> list[Path]:
    """speculators reads two files: `out` is their folder, or the first of them."""
    if format != "speculators":
        return [out]
    if out.suffix != ".npy":
        return [out / "d2t.npy", out / "t2d.npy"]
    if "d2t" not in out.name:
        raise RdkError(f"speculators reads d2t.npy and t2d.npy: name their folder, not {out}")
    return [out, out.with_name(out.name.replace("d2t", "t2d"))]


def save_map(ids: list[int], out: Path, format: str, vocab_size: int | None) -> None:
    if format == "sglang":
        save_pt(ids, out)
    elif format == "json":
        save_bytes(json.dumps(ids).encode() + b"\n", out)
    elif format == "txt":
        save_bytes("".join(f"{token}\n" for token in ids).encode(), out)
    elif format == "trtllm":
        _save_named({"d2t": _offsets(ids).int()}, out)
    elif vocab_size is None:
        raise RdkError(
            f"the {format} format has a t2d as long as the vocabulary: give --vocab-size"
        )
    else:
        mask = torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, torch.tensor(ids), True)
        if format == "d2t":
            _save_named({"d2t": _offsets(ids), "t2d": mask}, out)
            return
        for file, tensor in zip(files_of(out, format), (_offsets(ids), mask), strict=True):
            np.save(content := io.BytesIO(), tensor.numpy())
            save_bytes(content.getvalue(), file)


def _offsets(ids: list[int]) -> Tensor:
    return torch.tensor(sorted(ids)) - torch.arange(len(ids))


def _save_named(tensors: dict[str, Tensor], out: Path) -> None:
    (save_tensors if out.suffix == ".safetensors" else save_pt)(tensors, out)
