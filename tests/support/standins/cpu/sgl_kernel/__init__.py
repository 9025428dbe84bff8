"""The CPU operators that speculative decoding calls, in plain torch."""

import torch
from hollow import hollow_out_kernel_submodules, refuser

from . import attention, cache, gated, gemma, tree

for _module in (attention, cache, gated, gemma, tree):
    for _name, _operator in vars(_module).items():
        if _name.endswith("_cpu"):
            globals()[_name] = _operator
            setattr(torch.ops.sgl_kernel, _name, _operator)

__getattr__ = refuser(__name__)
hollow_out_kernel_submodules()
