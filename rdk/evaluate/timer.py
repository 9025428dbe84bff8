"""Timing a step as an engine meets it: with nothing of its data in the cache."""

import statistics
import time
from collections.abc import Callable

import torch


def microseconds(step: Callable[[], object], device: torch.device, repeats: int = 0) -> float:
    """The median. On a GPU the step is a CUDA graph, so it must not wait for the host."""
    step()
    if device.type == "cuda":
        with torch.cuda.device(device):
            return _on_gpu(step, repeats or 60)
    other_data, times = torch.ones(32 << 20, device=device), []
    for _ in range(repeats or 7):
        other_data.sum().item()
        started = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
    return 1e6 * statistics.median(times)


def _on_gpu(step: Callable[[], object], repeats: int) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    # Read, not written: dirty lines would charge their write-back to the step.
    other_data = torch.ones(128 << 20, device="cuda")
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in pairs:
        other_data.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(float(start.elapsed_time(end)) for start, end in pairs)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{device.type.upper()}, {threads} thread{'s' * (threads > 1)}"
