"""Which of the two implementations runs on a device."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from rdk.kernels import reference, reference_tap
from rdk.linear import linear
from rdk.quantised import Weight


def kernels_for(device: torch.device) -> ModuleType:
    """`fused` on NVIDIA's GPUs from Ampere on, and else `reference`. Both have the same names."""
    nvidia = device.type == "cuda" and torch.version.cuda
    if nvidia and find_spec("triton") and torch.cuda.get_device_capability(device)[0] >= 8:
        return import_module("rdk.kernels.fused")
    return reference


def tap_kernels_for(device: torch.device) -> ModuleType:
    """`tap`, or its twin in torch."""
    return reference_tap if kernels_for(device) is reference else import_module("rdk.kernels.tap")


def times(hidden: Tensor, weight: Weight) -> Tensor:
    """[M, d] states times all rows of a weight, which stays packed if it is."""
    if isinstance(weight, Tensor):
        return linear(hidden, weight)
    kernels = kernels_for(weight.device) if weight.dtype.itemsize == 2 else reference
    logits: Tensor = kernels.product(hidden, weight)
    return logits
