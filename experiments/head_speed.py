"""Hidden states to top-8: the sketch against the full head and a map of 32,768, on random weights.

Random states are the sketch's worst case: no two rows share a candidate.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import typer
from torch import Tensor

from experiments.common import record
from rdk.evaluate.timer import microseconds
from rdk.heads.sketch.fit import FittedSketch, SketchFitter
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.linear import linear
from rdk.models.placement import choose_device
from rdk.output_layer import OutputLayer
from rdk.stats.moments import Moments

HOT, CANDIDATES, MAP, K = 1024, 256, 32_768, 8  # the widest selection that `rdk build` makes
ON_GPU = {  # (V, d): ranks, rows
    (128_256, 4096): ([512, 1280, 1792], [1, 8, 64, 256, 512]),
    (151_936, 2560): ([512], [1, 8, 64, 256]),
    (248_320, 4096): ([512], [1, 8, 64, 256]),
    (49_152, 576): ([256], [1, 8, 64, 256]),
}
ON_CPU = {(128_256, 4096): ([512, 1280], [1, 8]), (49_152, 576): ([256], [1, 8, 64])}


def as_sglang(logits: Callable[[], Tensor]) -> Callable[[], object]:
    return lambda: logits().float().softmax(-1).topk(K)


def baselines(weight: Tensor, hidden: Tensor) -> dict[str, Callable[[], object]]:
    matmuls: dict[str, Callable[[], Tensor]] = {
        "full": partial(linear, hidden, weight),
        "map": partial(linear, hidden, weight[:MAP]),
    }
    if weight.is_cuda:
        one, fp8 = torch.ones((), device=weight.device), torch.float8_e4m3fn
        matmuls["fp8"] = partial(
            torch._scaled_mm, hidden.to(fp8), weight.to(fp8).T, one, one, out_dtype=weight.dtype
        )
    steps = {name: as_sglang(matmul) for name, matmul in matmuls.items()}
    return steps | {f"{name}_matmul": matmul for name, matmul in matmuls.items()}


def stages(head: SketchHead, hidden: Tensor) -> dict[str, Callable[[], object]]:
    """Each kernel as a graph of its own. All include the time of the empty graph."""
    from rdk.kernels.project import project
    from rdk.kernels.rescore import rescore
    from rdk.kernels.scan import scan

    operands, (logits, ids) = head.step.operands, head.score(hidden)
    z, lifted = project(operands, hidden, logits, ids)
    return {
        "empty": partial(hidden[0, :1].add_, 0),
        "project": partial(project, operands, hidden, logits, ids),
        "scan": partial(scan, operands, z),
        "rescore": partial(rescore, operands, scan(operands, z), lifted, hidden, logits, ids),
        "finish": partial(head.step.finish, logits, ids, K),
    }


def measure(
    size: int, dim: int, ranks: list[int], batches: list[int], device: torch.device
) -> list[dict[str, Any]]:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    weight = torch.randn(size, dim, device=device, dtype=dtype).mul_(0.02)
    states = torch.randn(2 * dim, dim, device=device, dtype=dtype)
    times = {
        rows: {
            name: microseconds(step, device)
            for name, step in baselines(weight, states[:rows]).items()
        }
        for rows in batches
    }
    started = time.perf_counter()
    fitter = SketchFitter(OutputLayer.of(weight), Moments.joint(states))
    shared, results = time.perf_counter() - started, []
    for rank in ranks:
        started = time.perf_counter()
        fitted = FittedSketch(fitter.fit(rank), torch.randperm(size)[:HOT], CANDIDATES)
        torch.get_device_module(device).synchronize()
        fit_seconds = shared + time.perf_counter() - started
        before = torch.cuda.memory_allocated() if weight.is_cuda else 0
        head = SketchHead(OutputLayer.of(weight), fitted)
        for rows in batches:
            hidden = states[:rows]
            row: dict[str, Any] = {
                "V": size,
                "d": dim,
                "rank": rank,
                "rows": rows,
                "fit_seconds": fit_seconds,
            }
            row["bytes"] = head.bytes_per_step / (2 * weight.numel())
            if weight.is_cuda:
                torch.cuda.reset_peak_memory_stats()
                head.topk(hidden, K)
                row["memory"] = (torch.cuda.max_memory_allocated() - before) / weight.nbytes
            row |= {"sketch": microseconds(partial(head.topk, hidden, K), device), **times[rows]}
            if weight.is_cuda and rows == 8:
                row["stages"] = {
                    name: microseconds(step, device) for name, step in stages(head, hidden).items()
                }
            row |= {f"{name}/sketch": row[name] / row["sketch"] for name in ("full", "map")}
            print(
                {
                    key: round(value, 3) if isinstance(value, float) else value
                    for key, value in row.items()
                },
                flush=True,
            )
            results.append(row)
        del head
    return results


def main() -> None:
    torch.manual_seed(0)
    device = choose_device(None)
    cases = ON_GPU if device.type == "cuda" else ON_CPU
    results = [row for shape, case in cases.items() for row in measure(*shape, *case, device)]
    record(f"head_speed_{device.type}", weights="random", unit="µs", results=results)


if __name__ == "__main__":
    typer.run(main)
