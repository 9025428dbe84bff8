"""`F.linear`, through oneDNN for float32 on the CPU.

torch sends that case to MKL, which runs at less than half of oneDNN's speed on AMD's cores.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_ONEDNN = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
_LARGE = 1 << 17  # weights: below this, oneDNN's cost for each call outweighs its gain


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    plain = weight.is_cpu and x.dtype == weight.dtype == torch.float32 and not x.requires_grad
    if _ONEDNN and plain and weight.numel() >= _LARGE and x.numel() and not weight.requires_grad:
        result: Tensor = _ONEDNN(x.contiguous(), weight.contiguous(), bias, "none", [], "")
        return result
    return F.linear(x, weight, bias)


def use_in(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = _Linear


class _Linear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
