"""The scan's matmul in torch: a sketch's levels, in the form that the device multiplies fastest."""

import math

import torch
from torch import Tensor

_LARGE = 1 << 20  # levels: below this, every form is quick


class Levels:
    """In float32, which holds the sums exactly."""

    def __init__(self, levels: Tensor, scale: Tensor) -> None:
        self.values, self.scale = levels.float(), scale.float()

    def times(self, z: Tensor) -> Tensor:
        """[M, r] whole numbers to scale * (levels @ z), [M, rows]."""
        return (self.values @ z.T).T * self.scale  # the matmul is fastest this way round


class Int8Levels(Levels):
    """For a CPU with VNNI. On others, torch's int8 matmul is a plain loop."""

    def __init__(self, levels: Tensor, scale: Tensor) -> None:
        self.values, self.scale = levels, scale.float()

    def times(self, z: Tensor) -> Tensor:
        return torch._int_mm(self.values, z.T.to(torch.int8).contiguous()).T * self.scale


class Int4Levels(Levels):
    """For any CPU. The results are in bfloat16, whose error is small beside the sketch's own."""

    def __init__(self, levels: Tensor, scale: Tensor) -> None:
        self._group = math.gcd(levels.shape[1], 256)
        self.values = torch._convert_weight_to_int4pack_for_cpu((levels + 8).int(), 1)
        with_zeros = torch.stack([scale, torch.zeros_like(scale)], 1)
        self.scale = with_zeros.repeat(levels.shape[1] // self._group, 1, 1)

    def times(self, z: Tensor) -> Tensor:
        return torch._weight_int4pack_mm_for_cpu(z.bfloat16(), self.values, self._group, self.scale)


def fastest(levels: Tensor, scale: Tensor) -> Levels:
    """Of int8 [rows, r] levels and their bfloat16 scales."""
    if not levels.is_cpu or levels.numel() < _LARGE:
        return Levels(levels, scale)
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    vnni = wide and torch.cpu.get_capabilities().get("avx512_vnni")
    return (Int8Levels if vnni else Int4Levels)(levels, scale)
