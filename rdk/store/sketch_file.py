"""A sketch as a bundle holds it."""

from dataclasses import dataclass, fields
from pathlib import Path

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.heads.sketch.fit import FittedSketch
from rdk.kernels import RANK_STEP
from rdk.kernels.operands import MAX_CANDIDATES, PICKS, Sketch
from rdk.output_layer import OutputLayer
from rdk.store.fingerprint import Fingerprint
from rdk.tensor_files import load_tensors, save_tensors


@dataclass(frozen=True)
class StoredSketch:
    fitted: FittedSketch
    fingerprint: Fingerprint  # of the weights that it belongs to
    token_ids: Tensor | None
    bridge: Tensor | None = None  # if it has restored rows too; the weights are then the target's

    @staticmethod
    def of(fitted: FittedSketch, output: OutputLayer) -> "StoredSketch":
        return StoredSketch(fitted, Fingerprint.of(output), output.token_ids)

    def save(self, path: Path, *, private: bool = False) -> None:
        sketch, hot, candidates = vars(self.fitted).values()
        own = {"gain": sketch.gain.double(), "hot": hot, "candidates": torch.tensor(candidates)}
        optional = {"token_ids": self.token_ids, "bridge": self.bridge}
        own |= {name: tensor for name, tensor in optional.items() if tensor is not None}
        save_tensors(vars(sketch) | vars(self.fingerprint) | own, path, private=private)

    @staticmethod
    def load(path: Path) -> "StoredSketch":
        tensors = load_tensors(path)
        tensors = _for_older_files(tensors) | tensors
        _check(tensors, path)
        parts = {field.name: tensors[field.name] for field in fields(Sketch)}
        sketch = Sketch(**parts | {"gain": tensors["gain"].float()})
        return StoredSketch(
            FittedSketch(sketch, tensors["hot"], int(tensors["candidates"])),
            Fingerprint(tensors["probes"], tensors["marks"]),
            tensors.get("token_ids"),
            tensors.get("bridge"),
        )


def _for_older_files(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With these, a sketch takes states as they come, and skips no candidate."""
    if "error" in tensors:
        return {}
    dim = torch.atleast_1d(tensors.get("projection", torch.empty(0))).shape[-1]
    scalars = {name: torch.zeros(()) for name in ("length", "level", "error")}
    return scalars | {"centre": torch.zeros(dim)}


def _check(tensors: dict[str, Tensor], path: Path) -> None:
    """The kernels trust these shapes and ids."""
    size, dim, rank, hot = (
        len(torch.atleast_1d(tensors.get(name, torch.empty(0))))
        for name in ("marks", "probes", "offset", "hot")
    )
    bridge = tensors.get("bridge")
    own_dim = dim if bridge is None else torch.atleast_1d(bridge).shape[-1]
    layout: dict[str, object] = (
        {} if bridge is None else {"bridge": (torch.bfloat16, (dim + 1, own_dim))}
    )
    layout |= {
        "projection": (torch.bfloat16, (rank, own_dim)),
        "gain": (torch.float64, ()),
        **dict.fromkeys(("length", "level", "error"), (torch.float32, ())),
        "centre": (torch.float32, (own_dim,)),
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
