"""The process that `engine.run_engine` starts."""

import json
import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace


def seed_on_cpu():
    """The deterministic mode needs a GPU. Take its seeds, with its hash interpreted, and its
    replacements of torch's operators, which are as shy of float64 here as there."""
    import torch
    from sglang.kernels.ops.sampling.murmur_hash import murmur_hash32_kernel
    from sglang.srt.batch_invariant_ops import batch_invariant_ops as ops
    from sglang.srt.sampling import sampling_params_pool

    def hashes(seeds, positions, columns):
        shape = len(seeds), len(columns)
        out = torch.empty(shape, dtype=torch.uint32)
        murmur_hash32_kernel[shape[0], 1](seeds, positions, columns, out, *shape, BLOCK_SIZE=4096)
        return out

    def matmul(a, b, bias=None, out_dtype=None):
        assert a.dtype != torch.float64
        product = torch.from_numpy(a.detach().float().numpy() @ b.detach().float().numpy())
        return (product if bias is None else product + bias).to(out_dtype or a.dtype)

    torch.ops.sgl_kernel.murmur_hash32_cpu = SimpleNamespace(default=hashes)
    sampling_params_pool._deterministic = lambda: True
    ops.get_dispatch_device_backend = lambda: "CPU"
    ops.matmul_persistent = ops.bmm_batch_invariant = matmul
    ops.mean_dim = lambda x, dim, keepdim: x.sum(dim, keepdim) / x.shape[dim]
    ops.log_softmax = lambda x, dim: x - x.logsumexp(dim, keepdim=True)
    ops.enable_batch_invariant_mode()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    if job["sampled_on_cpu"]:
        os.environ["TRITON_INTERPRET"] = "1"
        from sglang.srt.speculative import eagle_utils

        eagle_utils._verify_uses_greedy = lambda is_all_greedy, **_: is_all_greedy
        if "sampling_seed" in job["sampling"][0]:
            seed_on_cpu()
    import sglang

    if job["engine"].get("device") == "cpu":
        # Importing SGLang again in each child is most of a start. The tests of `sglang serve` and
        # `rdk bench`, and all those on a GPU, spawn as SGLang does.
        multiprocessing.set_start_method("fork")
        multiprocessing.set_start_method = lambda *args, **kwargs: None
    engine = sglang.Engine(**job["engine"])
    request = dict(input_ids=job["prompts"], sampling_params=job["sampling"], **job["request"])
    outputs = engine.generate(**request)
    answers = [
        {"tokens": output["output_ids"], "cycles": output["meta_info"].get("spec_verify_ct")}
        for output in outputs
    ]
    (folder / "answers.json").write_text(json.dumps(answers))
    engine.shutdown()
