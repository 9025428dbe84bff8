"""Compile the kernels for a card that is not here: `python -m tests.support.compiling 86`.

Each launch of a draft step is compiled in place of being run. It prints the most shared memory
that each kernel asks for.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from experiments.formats import packed
from rdk.kernels import common, fused, scan
from rdk.kernels.context import Context
from rdk.kernels.operands import Restored, Sketch, arrange

SIZE, DIM, RANK = 32_768, 4096, 1792  # a larger vocabulary only lengthens the grid


def pretend(capability):
    """Returns the list to which each launch adds its compiled kernel."""
    compiled = []
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *args, **options: compiled.append(
            kernel.run(*args, grid=grid, warmup=True, **options)
        )
    )
    common.is_nvidia = scan.is_nvidia = lambda device: True
    torch.cuda.get_device_capability = lambda device: divmod(capability, 10)
    torch.mm = lambda a, b, out_dtype: torch.empty(len(a), b.shape[1], dtype=out_dtype)
    return compiled


def launch_everything():
    weight, one = torch.empty(SIZE, DIM, dtype=torch.bfloat16), torch.ones(())
    codes, each = torch.zeros(SIZE, RANK // 4, dtype=torch.int8), weight[:, 0]
    sketch = Sketch(
        weight[:RANK], one, torch.zeros(RANK), codes, each, each, one, torch.zeros(DIM), one, one
    )
    step = fused.Step(arrange(sketch, weight, torch.arange(1024), 256))
    for rows in (8, 16, 32, 64, 128):  # one for each choice of tiles
        logits, ids = step.score(weight[:rows], top_only=True)
    step.finish(logits, ids, 8)
    step.argmax(logits, ids)

    # Cards before Ada have no fp8 type, and NVFP4 has it in its scales.
    small = packed(torch.randn(128, DIM), "nvfp4").read(weight.dtype)
    restored = Restored(small, 0, weight[: DIM + 1], one)
    fused.Step(arrange(sketch, weight, torch.arange(8), 256, None, restored)).score(weight[:16])
    for rows in (16, 128):
        fused.product(weight[:rows], small)

    matches = fused.match(Context.of(ids[:1, :100]), len(ids))
    fused.mix(logits, ids, matches, codes[:, 0].contiguous(), torch.ones(8))
    fused.grow(None, ids[:, 0], None)
    fused.round_block(torch.zeros(32, 128), torch.eye(32))


if __name__ == "__main__":
    kernels = pretend(int(sys.argv[1]))
    launch_everything()
    kernels.sort(key=lambda kernel: kernel.metadata.shared)
    print(json.dumps({k.name: k.metadata.shared for k in kernels if k.asm["cubin"]}))
