"""Timing a step as an engine meets it: with nothing of its data in the cache."""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

Step = Callable[[], object]

ROUNDS = 9
_SCHEDULER = Path("/proc/thread-self/schedstat")


def microseconds(step: Step, device: torch.device, repeats: int = 0) -> float:
    """The median. On a GPU the step is a CUDA graph, so it must not wait for the host."""
    timer = _timer(step, _other_data(device))
    return timer(repeats or (60 if device.type == "cuda" else 7))


def rounds(steps: Sequence[Step], device: torch.device, between: float) -> list[list[float]]:
    """Each step's microseconds in each round. They take turns, so that a slow spell hits all.

    `between` is the bytes that an engine reads between two steps.
    """
    other_data = _other_data(device, between)
    timers = [_timer(step, other_data) for step in steps]
    repeats = 7 if device.type == "cuda" else 1
    taken = [[timer(repeats) for timer in timers] for _ in range(ROUNDS)]
    return [list(own) for own in zip(*taken, strict=True)]


def _other_data(device: torch.device, most: float = torch.inf) -> Tensor:
    """To push the step's out. It is read, not written: dirty lines would slow the step.

    On a GPU, reading it must also last until the host has launched the step.
    """
    size = 512 << 20 if device.type == "cuda" else min(most, 128 << 20)
    return torch.ones(int(size) // 4, device=device)


def _timer(step: Step, other_data: Tensor) -> Callable[[int], float]:
    """From a number of repeats to their median."""
    step()
    if (device := other_data.device).type == "cuda":
        return _gpu_timer(step, other_data)

    def once() -> float:
        other_data.sum().item()
        started, before = time.perf_counter(), _queued()
        step()
        torch.get_device_module(device).synchronize()
        queued = _queued() - before if device.type == "cpu" else 0
        return 1e6 * (time.perf_counter() - started - queued)

    return lambda repeats: statistics.median(once() for _ in range(repeats))


def _queued() -> float:
    """The seconds that this thread has waited for a core that others held, if the system says."""
    try:
        return int(_SCHEDULER.read_bytes().split()[1]) / 1e9
    except OSError:
        return 0


def _gpu_timer(step: Step, other_data: Tensor) -> Callable[[int], float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(other_data.device), torch.cuda.graph(graph):
        step()

    def median(repeats: int) -> float:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        with torch.cuda.device(other_data.device):
            for start, end in pairs:
                other_data.sum()
                start.record()
                graph.replay()
                end.record()
            torch.cuda.synchronize()
        return 1000 * statistics.median(float(start.elapsed_time(end)) for start, end in pairs)

    return median


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{device.type.upper()}, {threads} thread{'s' * (threads > 1)}"
