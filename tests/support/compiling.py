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
from rdk.kernels import common, fused, scan, tap
from rdk.kernels.context import History
from rdk.kernels.operands import Restored, Sketch, arrange
from rdk.kernels.samples import Samples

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

    history, slots = History(8, SIZE, weight.device), torch.arange(8)
    samples, foreign = Samples.empty(1024, weight), codes[:, 0].contiguous()
    chain = history.context(slots, ids[:8, :3], slots[0])  # as vLLM gives it
    for context in (chain, history.context(slots, is_block=True)):
        rows = len(ids) if context.is_block else 8
        fused.boost(logits[:rows], ids[:rows], context, foreign, torch.ones(8))
        tap.note(samples, history, context, weight[:rows])
    tap.verified(samples, history, slots, ids[:8, :4], slots, foreign, True)
    fused.match(chain, 8)
    fused.pick(weight[:8].repeat(1, 8), torch.arange(SIZE))
    fused.grow(None, ids[:, 0], None)
    fused.round_block(torch.zeros(32, 128), torch.eye(32))


if __name__ == "__main__":
    kernels = pretend(int(sys.argv[1]))
    launch_everything()
    kernels.sort(key=lambda kernel: kernel.metadata.shared)
    print(json.dumps({k.name: k.metadata.shared for k in kernels if k.asm["cubin"]}))
