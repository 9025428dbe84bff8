"""The sketch's file in a bundle."""

from pathlib import Path

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.files import load_tensors, save_tensors
from rdk.heads.fingerprint import Fingerprint
from rdk.heads.sketch.head import SketchHead
from rdk.kernels.operands import MAX_CANDIDATES, PICKS, RANK_STEP, Sketch


def save_sketch(path: Path, weight: Tensor, sketch: Sketch, hot: Tensor, candidates: int) -> None:
    fingerprint = Fingerprint.of(weight)
    tensors = vars(sketch) | {
        "gain": torch.tensor(sketch.gain, dtype=torch.float64),
        "hot": hot,
        "candidates": torch.tensor(candidates),
        "probes": fingerprint.probes,
        "marks": fingerprint.marks,
    }
    save_tensors(tensors, path)


def load_sketch(path: Path, weight: Tensor) -> SketchHead:
    tensors = load_tensors(path)
    _check(tensors, path)
    Fingerprint(tensors["probes"], tensors["marks"]).check(weight, f"the sketch in {path.parent}")
    parts = {name: tensors[name] for name in ("projection", "offset", "codes", "scale", "bias")}
    sketch = Sketch(gain=float(tensors["gain"]), **parts)
    return SketchHead(weight, sketch, tensors["hot"], int(tensors["candidates"]))


def _check(tensors: dict[str, Tensor], path: Path) -> None:
    """The kernels trust these shapes and ids."""
    size, dim, rank, hot = (
        len(torch.atleast_1d(tensors.get(name, torch.empty(0))))
        for name in ("marks", "probes", "offset", "hot")
    )
    layout = {
        "projection": (torch.bfloat16, (rank, dim)),
        "gain": (torch.float64, ()),
        "offset": (torch.float32, (rank,)),
        "codes": (torch.int8, (size, rank // 4)),
        "scale": (torch.bfloat16, (size,)),
        "bias": (torch.bfloat16, (size,)),
        "hot": (torch.int64, (hot,)),
        "candidates": (torch.int64, ()),
        "probes": (torch.float32, (dim, 2)),
        "marks": (torch.float32, (size, 2)),
    }
    for name, expected in layout.items():
        found = tensors.get(name)
        if found is None or (found.dtype, found.shape) != expected or not found.isfinite().all():
            raise RdkError(f"{path} is damaged: {name} is missing or malformed")
    ids, candidates = tensors["hot"], int(tensors["candidates"])
    if not (
        rank % RANK_STEP == 0
        and 0 < hot == len(ids[(ids >= 0) & (ids < size)].unique())
        and PICKS <= candidates <= MAX_CANDIDATES
        and candidates.bit_count() == 1
    ):
        raise RdkError(f"{path} is damaged: its rank, hot ids or candidates are impossible")
