"""Timing on the GPU, and recording results with the machine that gave them."""

import json
import statistics
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch


def graph_microseconds(step: Callable[[], object], repeats: int = 60) -> float:
    """The median time of `step` as a CUDA graph, with L2 emptied of its data before each replay."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    # Read, not written: dirty lines would charge their write-back to the step.
    other_data = torch.ones(128 << 20, dtype=torch.float32, device="cuda")
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in pairs:
        other_data.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return round(
        1000 * statistics.median(float(start.elapsed_time(end)) for start, end in pairs), 1
    )


def record(path: Path, **results: object) -> None:
    on_gpu = torch.cuda.is_available()
    machine = {
        "device": torch.cuda.get_device_name()
        if on_gpu
        else f"CPU, {torch.get_num_threads()} threads",
        **{name: version(name) for name in ["torch", "triton"][: 1 + on_gpu]},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, **results}, indent=1) + "\n")
