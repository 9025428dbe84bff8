"""The time that a step adds to a longer CUDA graph, as in an engine, with a cold L2 cache."""

import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

STEPS, ROUNDS = 10, 9


@functools.cache
def _other_data() -> Tensor:
    return torch.ones(32 << 20, device="cuda")


def _graph(step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    step()
    _other_data().sum()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(STEPS):
            _other_data().sum()
            step()
    return graph


@functools.cache
def _without() -> torch.cuda.CUDAGraph:
    return _graph(lambda: None)


def added_microseconds(step: Callable[[], object]) -> float:
    """The median difference between graphs that flush the cache with and without the step."""
    without, with_step = _without(), _graph(step)
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(3)] for _ in range(ROUNDS)]
    for start, middle, end in marks:
        without.replay()  # the host gets ahead meanwhile
        start.record()
        with_step.replay()
        middle.record()
        without.replay()
        end.record()
    torch.cuda.synchronize()
    gaps = (float(a.elapsed_time(b) - b.elapsed_time(c)) for a, b, c in marks)
    return 1000 * statistics.median(gaps) / STEPS
