"""The scan's matmul in torch: a sketch's levels, in the form that the device multiplies fastest."""

import torch
from torch import Tensor

_LARGE = 1 << 20  # levels: below this, either form is quick
_POINTWISE = [1, 1], [0, 0], [1, 1], 1  # a convolution's stride, padding, dilation and groups


class Levels:
    """In float32, which holds the sums exactly."""

    def __init__(self, levels: Tensor, scale: Tensor, bias: Tensor) -> None:
        self.values, self.scale, self.bias = levels.float(), scale.float(), bias.float()
        self.rank = levels.shape[1]
        self.most = 64 if levels.is_cpu else 256  # states at a time, which bounds the memory

    def estimates(self, z: Tensor) -> Tensor:
        """[M, r] whole numbers to scale * (levels @ z) + bias, [M, rows]."""
        return torch.addcmul(self.bias, z @ self.values.T, self.scale)


class Int8Levels(Levels):
    """For an x86 CPU, as a convolution in oneDNN over M pixels.

    Without VNNI, its matmul would pack the levels again at each call. So would its convolution,
    for many pixels. It wants z unsigned, so 128 is added.
    """

    def __init__(self, levels: Tensor, scale: Tensor, bias: Tensor) -> None:
        self.scale, self.rank, self.most = scale.float(), levels.shape[1], 32
        self.bias = bias - 128 * self.scale * levels.sum(1)
        self._zeros, pixels = torch.zeros(len(levels), dtype=torch.long), [1, levels.shape[1], 1, 8]
        self.values = torch.ops.onednn.qconv_prepack(
            levels[:, :, None, None], self.scale, 1.0, 0, *_POINTWISE, pixels
        )

    def estimates(self, z: Tensor) -> Tensor:
        image = (z + 128).to(torch.uint8)[None, None].permute(0, 3, 1, 2)
        weights = self.values, self.scale, self._zeros, self.bias
        result: Tensor = torch.ops.onednn.qconv_pointwise(
            image, 1.0, 0, *weights, *_POINTWISE, 1.0, 0, torch.float32, "none", [], ""
        )
        return result[0, :, 0].T


def fastest(levels: Tensor, scale: Tensor, bias: Tensor) -> Levels:
    """Of int8 [rows, r] levels, and their scales and biases."""
    x86 = levels.is_cpu and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return (Int8Levels if x86 and levels.numel() >= _LARGE else Levels)(levels, scale, bias)
