"""Device functions that several kernels share."""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from rdk.kernels import operands

EXCLUDED = tl.constexpr(operands.EXCLUDED)
SURE = tl.constexpr(operands.SURE)
TAKEN = tl.constexpr(-(2**31))


@functools.cache
def launch_options(device: torch.device) -> dict[str, bool]:
    """From Hopper on, a kernel can start while the one before it drains."""
    overlap = is_nvidia(device) and torch.cuda.get_device_capability(device)[0] >= 9
    return {"OVERLAP": True, "launch_pdl": True} if overlap else {"OVERLAP": False}


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Nothing that an earlier kernel writes may be read before this, and nothing be written."""
    if OVERLAP:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()


@triton.jit
def await_then_release(OVERLAP: tl.constexpr) -> None:
    """As `await_inputs`, but the next kernel may at once read what was written before this one."""
    if OVERLAP:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.constexpr_function
def power_of_two(least: int) -> int:
    """For use in a kernel. SGLang replaces `triton.next_power_of_2` with a plain function."""
    return 1 << (least - 1).bit_length()


@triton.jit
def finite(logits: tl.tensor) -> tl.tensor:
    """As `reference.finite`."""
    return tl.where(logits > EXCLUDED, tl.minimum(logits, -EXCLUDED), EXCLUDED)


@triton.jit
def scale_to(length: tl.tensor, squares: tl.tensor) -> tl.tensor:
    """The factor that gives this length to a state with this sum of squares."""
    return tl.where(length > 0, length / tl.sqrt(tl.maximum(squares, 1e-30)), 1.0)


@triton.jit
def sort_key(x: tl.tensor) -> tl.tensor:
    """int32 in the order of the float32 `x`: a warp reduces integers in one instruction.

    The key of a key is the float's own bits.
    """
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def take_best(keys: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The highest key, its first column, and the keys without it."""
    best = tl.max(keys, 0)
    column = tl.min(tl.where(keys == best, columns, 2**30), 0)
    return best, column, tl.where(columns == column, TAKEN, keys)
