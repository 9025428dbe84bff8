"""A fitted sketch with its settings, and its file in a bundle."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from rdk.bundle import SKETCH, Bundle
from rdk.errors import RdkError
from rdk.files import load_tensors, save_tensors
from rdk.heads.fingerprint import Fingerprint
from rdk.kernels.operands import MAX_CANDIDATES, PICKS, RANK_STEP, Sketch
from rdk.manifest import SketchSettings
from rdk.models.drafter import OutputLayer


@dataclass(frozen=True)
class Fitted:
    sketch: Sketch
    hot: Tensor  # int64 [H], rows of the weight
    candidates: int

    @property
    def rank(self) -> int:
        return len(self.sketch.offset)

    @property
    def settings(self) -> SketchSettings:
        return SketchSettings(self.rank, len(self.hot), self.candidates)


def save_sketch(folder: Path, output: OutputLayer, fitted: Fitted) -> None:
    tensors = (
        vars(fitted.sketch)
        | vars(Fingerprint.of(output.weight))
        | {
            "gain": torch.tensor(fitted.sketch.gain, dtype=torch.float64),
            "hot": fitted.hot,
            "candidates": torch.tensor(fitted.candidates),
        }
    )
    if output.token_ids is not None:
        tensors["token_ids"] = output.token_ids
    save_tensors(tensors, folder / SKETCH)


def load_sketch(bundle: Bundle) -> tuple[Fitted, Fingerprint]:
    """The sketch, and the fingerprint of the weights that it belongs to."""
    if bundle.manifest["sketch"] is None:
        raise RdkError(f"{bundle.path} has no sketch head: run `rdk build` with --draft")
    tensors = load_tensors(bundle.file(SKETCH))
    _check(tensors, bundle.path / SKETCH)
    parts = {name: tensors[name] for name in ("projection", "offset", "codes", "scale", "bias")}
    sketch = Sketch(gain=float(tensors["gain"]), **parts)
    fingerprint = Fingerprint(tensors["probes"], tensors["marks"])
    return Fitted(sketch, tensors["hot"], int(tensors["candidates"])), fingerprint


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
