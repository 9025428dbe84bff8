"""Where a model runs, and in what dtype."""

import os
from dataclasses import dataclass

import torch

from rdk.arguments import DTYPES, one_of
from rdk.errors import RdkError, first_line


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device
    dtype: torch.dtype
    spread: bool = False  # over all GPUs, and then the CPU

    @staticmethod
    def choose(device: str | None = None, dtype: str | None = None) -> "LoadOptions":
        """By default the GPU, if there is one, in bfloat16; else the CPU in float32."""
        place = choose_device(None if device == "auto" else device)
        dtype = one_of(DTYPES, "dtype", dtype or ("float32" if place.type == "cpu" else "bfloat16"))
        return LoadOptions(place, getattr(torch, dtype), device == "auto")

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def choose_device(name: str | None) -> torch.device:
    """The named device, or else the GPU when there is one: under torchrun, this rank's."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda" and torch.cuda.is_available():
        name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RdkError(f"device {name!r} is not available: {first_line(error)}") from error
