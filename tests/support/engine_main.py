"""The process that `engine.run_engine` starts."""

import json
import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace


def seed_on_cpu():
    """The deterministic mode needs a GPU. Take its seeds alone, with its hash interpreted."""
    import torch
    from sglang.kernels.ops.sampling.murmur_hash import murmur_hash32_kernel
    from sglang.srt.sampling import sampling_params_pool

    def hashes(seeds, positions, columns):
        shape = len(seeds), len(columns)
        out = torch.empty(shape, dtype=torch.uint32)
        murmur_hash32_kernel[shape[0], 1](seeds, positions, columns, out, *shape, BLOCK_SIZE=4096)
        return out

    torch.ops.sgl_kernel.murmur_hash32_cpu = SimpleNamespace(default=hashes)
    sampling_params_pool._deterministic = lambda: True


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
