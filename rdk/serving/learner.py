"""When a serving head is refitted, and how the result takes its place."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from rdk.heads.boosted.boosted_head import BoostedHead
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.ranks import Ranks
from rdk.serving.refit import Refit, refit
from rdk.serving.room import KEPT
from rdk.serving.tap import Lessons, Tap, without_context

_FIRST = 256  # positions before the first refit: cycles, counted for each request
_LONGEST = 1 << 22  # between two refits
_THREADS = 4  # of the CPU, for the decompositions of a refit beside a serving GPU


class Learner:
    """It refits each time that its traffic has doubled, and sooner in idle time."""

    def __init__(self, head: SketchHead, tap: Tap, sampled: bool) -> None:
        self._head, self._tap, self._sampled = head, tap, sampled
        self._batches: deque[Lessons] = deque()
        self._rows = self._fitted_at = 0
        self._ranks, self._their_ranks = Ranks.apart(), Ranks.apart()  # one for each thread
        self._streams: Any = torch.get_device_module(head.output.device)
        self._stream = self._streams.Stream()
        self._thread = ThreadPoolExecutor(1, "rdk-refit")
        self._job: Future[Refit] | None = None

    def add(self, lessons: Lessons) -> None:
        self._batches.append(lessons)
        self._rows += len(lessons["ids"])
        while self._rows > KEPT and len(self._batches) > 1:
            self._rows -= len(self._batches.popleft()["ids"])

    def begin_anew(self) -> None:
        """The traffic, or the weights, have changed: learn as eagerly as at the start."""
        self._tap.positions = self._fitted_at = 0

    def begin_with(self, lessons: Lessons | None) -> Refit | None:
        """At start-up, refit on the first rank's lessons from an earlier run."""
        if (lessons := self._ranks.gather(lessons)[0]) is None:
            return None
        order = torch.randperm(len(lessons["ids"]), generator=torch.Generator().manual_seed(0))
        for rows in order.split(256):  # so that new traffic replaces them little by little
            self.add(self._on_device({name: column[rows] for name, column in lessons.items()}))
        self._tap.positions = self._rows // self._tap.steps
        if self._rows < _FIRST:
            return None
        self._start(serving=False)
        self.settle()
        return self._finish()

    def rehearse(self) -> None:
        """A refit on noise, which is thrown away. The first use of a kernel stalls a whole GPU."""
        noise = torch.randn(1024, self._head.dim, generator=torch.Generator().manual_seed(0))
        lessons = without_context(noise, torch.zeros(len(noise), dtype=torch.int32))
        self._submit([self._on_device(lessons)], serving=False).result()

    def tick(self, idle: bool) -> Refit | None:
        """Between two cycles, on all ranks. Gives a refit that has ended, or raises its failure."""
        if self._job is None:
            new = self._tap.positions - self._fitted_at
            enough = max(min(self._fitted_at, _LONGEST), _FIRST)
            if new >= (max(enough // 4, _FIRST // 2) if idle else enough):
                self._start()
            return None
        if idle:  # an idle scheduler spins, and would keep the interpreter from the refit
            wait([self._job], 0.005)
        return self._finish() if all(self._ranks.gather(self._job.done())) else None

    def settle(self) -> None:
        """Wait until no refit reads the weights."""
        wait([self._job] if self._job else [])

    def _on_device(self, lessons: Lessons) -> Lessons:
        output = self._head.output
        lessons = {name: column.to(output.device) for name, column in lessons.items()}
        return lessons | {"hidden": lessons["hidden"].to(output.dtype)}

    def _start(self, serving: bool = True) -> None:
        self._fitted_at = self._tap.positions
        self._job = self._submit(list(self._batches), serving)

    def _submit(self, batches: list[Lessons], serving: bool) -> Future[Refit]:
        (written := self._streams.Event()).record()
        return self._thread.submit(self._refit, batches, written, serving)

    @torch.no_grad()
    def _refit(self, batches: list[Lessons], written: Any, serving: bool) -> Refit:
        on_gpu = self._head.output.device.type != "cpu"
        pause = self._pause if on_gpu and serving else None
        if pause:
            torch.set_num_threads(_THREADS)  # of this thread: an engine leaves itself one
        written.synchronize()
        with self._streams.stream(self._stream):
            try:
                return refit(self._head, batches, self._their_ranks, self._sampled, pause)
            finally:
                if on_gpu:
                    self._stream.synchronize()

    def _pause(self) -> None:
        """Large kernels back to back would starve the server's small ones."""
        self._stream.synchronize()
        time.sleep(0.02)

    def _finish(self) -> Refit:
        assert self._job is not None
        job, self._job = self._job, None
        if (new := job.result()).is_new:
            self._head.take(new.output, new.fitted, new.step)
            if isinstance(self._head, BoostedHead) and new.numbers is not None:
                self._head.take_numbers(new.numbers)
        return new
