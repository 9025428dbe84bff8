"""A head's weight, plain or quantised, among the tensors of a file."""

from collections.abc import Mapping
from typing import get_args

import torch
from torch import Tensor

from rdk.quantised.rows import Kind, Quantised, Weight


def as_tensors(weight: Weight, name: str) -> dict[str, Tensor]:
    """A quantised one has its codes under its kind, and an empty `like` for width and dtype."""
    if isinstance(weight, Tensor):
        return {name: weight}
    parts = dict(zip((weight.kind, "scales", "zeros"), weight.parts, strict=False)) | {
        "factor": torch.tensor(weight.factor, dtype=torch.float64),
        "group": torch.tensor(weight.group),
        "like": torch.empty(0, weight.dim, dtype=weight.dtype),
    }
    return {f"{name}.{key}": tensor for key, tensor in parts.items()}


def from_tensors(tensors: Mapping[str, Tensor], name: str) -> Weight | None:
    own = {key.removeprefix(f"{name}."): tensor for key, tensor in tensors.items()}
    kind: Kind | None = next((kind for kind in get_args(Kind) if kind in own), None)
    if kind is None or not own.keys() >= {"scales", "factor", "group", "like"}:
        return tensors.get(name)
    numbers = float(own["factor"]), int(own["group"]), own["like"].shape[-1]
    return Quantised(kind, own[kind], own["scales"], own.get("zeros"), *numbers, own["like"].dtype)
