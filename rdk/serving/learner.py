"""When a serving head is refitted, and how the result takes its place."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from threading import Lock
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.heads.boosted.boosted_head import BoostedHead
from rdk.heads.sketch.fit import FittedSketch
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.output_layer import OutputLayer
from rdk.ranks import Ranks
from rdk.serving.host import HostProcess, described, in_thread
from rdk.serving.refit import Refitter, Verdict, with_offset
from rdk.serving.room import KEPT
from rdk.serving.tap import Lessons

Kept = TypeVar("Kept")
Shared = TypeVar("Shared")

_FIRST = 256  # positions before the first refit: cycles, counted for each request
_LONGEST = 1 << 22  # between two refits
_PIECE = 4 << 20  # bytes that leave the device at a time


class Refit(NamedTuple):
    verdict: Verdict
    is_taken: bool  # in any part
    head: tuple[OutputLayer, FittedSketch, list[Tensor]] | None  # None if this rank's is as it was


class Learner:
    """It refits each time that its traffic has doubled, and sooner in idle time.

    A thread waits for the host's process, and meets the other ranks. The scheduler only copies
    the result over the old head, so a refit takes no time or memory of the device beyond that.
    """

    def __init__(self, head: SketchHead, ranks: Ranks, sampled: bool, rank: int) -> None:
        """`ranks` are for its thread alone. `rank` is that of a sketch fitted to many states."""
        self._head, self._ranks = head, ranks
        self._refitter = partial(Refitter, sampled=sampled, ranks=(head.setting.rank, rank))
        self._batches: deque[Lessons] = deque()
        self._rows = self.positions = self._fitted_at = 0
        self._streams: Any = torch.get_device_module(head.output.device)
        self._stream = self._streams.Stream()
        self._process: HostProcess[Refitter] | None = None
        self._job: tuple[Future[Refit], int] | None = None
        self._version, self._reading = 0, Lock()  # of the weights

    def is_done(self, seconds: float | None = 0) -> bool:
        """Whether this rank's part of a refit has ended, or does so soon."""
        return self._job is not None and bool(wait([self._job[0]], seconds).done)

    def is_due(self, idle: bool) -> bool:
        enough = max(min(self._fitted_at, _LONGEST), _FIRST)
        enough = max(enough // 4, _FIRST // 2) if idle else enough
        has_states = self._rows >= _FIRST // 2
        return not self._job and has_states and self.positions - self._fitted_at >= enough

    def add(self, lessons: Lessons) -> None:
        self._batches.append(lessons)
        self._rows += len(lessons["ids"])
        while self._rows > KEPT and len(self._batches) > 1:
            self._rows -= len(self._batches.popleft()["ids"])

    def begin_anew(self) -> None:
        """The traffic has changed: learn as eagerly as at the start."""
        self.positions = self._fitted_at = 0

    def weights_changing(self) -> None:
        """A refit that is under way reads them no more, and is dropped."""
        with self._reading:
            self._version += 1

    def weights_changed(self) -> None:
        self.weights_changing()  # an engine may have served, and begun a refit, since it said so
        self._batches.clear()
        self._rows = 0
        self.begin_anew()
        self.close()

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.close()

    def start(self) -> None:
        self._fitted_at, version = self.positions, self._version
        work = partial(self._refit, list(self._batches), partial(self._on_host, version))
        self._job = in_thread(work), version

    def begin_with(self, lessons: Lessons) -> None:
        """Refit on an earlier run's lessons, here and on the device, which does not serve yet."""
        order = torch.randperm(len(lessons["ids"]), generator=torch.Generator().manual_seed(0))
        lessons = lessons | {"hidden": lessons["hidden"].to(self._head.output.dtype)}
        for rows in order.split(256):  # so that new traffic replaces them little by little
            self.add({name: column[rows] for name, column in lessons.items()})
        if self._rows >= _FIRST:
            self.positions = self._fitted_at = self._rows // 3
            refitter = self._refitter(self._head.output)
            here = partial(self._refit, list(self._batches), lambda f, *a: f(refitter, *a))
            self._job = in_thread(here), 0
            self.is_done(None)

    def rehearse(self) -> None:
        """Leave pinned memory in torch's cache: getting it stalls a whole GPU."""
        _pinned([torch.empty(_PIECE, dtype=torch.uint8), *self._head.step.operands.tensors()])

    def finish(self) -> Refit | None:
        """Between two cycles, on all ranks. None for a refit to weights that are gone."""
        assert self._job is not None
        (job, version), self._job = self._job, None
        if version != self._version:
            self._fitted_at = 0
            return None
        if job.exception() is not None:
            self.close()
        if (refit := job.result()).head is not None:
            self._head.take(*refit.head)
        if isinstance(self._head, BoostedHead) and refit.verdict.numbers is not None:
            self._head.take_numbers(refit.verdict.numbers)
        return refit

    @torch.no_grad()
    def _refit(self, batches: list[Lessons], call: Callable[..., Any]) -> Refit:
        """Raises on every rank if it fails on any."""
        head, on_all = self._head, partial(_on_all, self._ranks)
        old = head.numbers if isinstance(head, BoostedHead) else None
        fitted, scores = on_all(lambda: call(Refitter.fit, batches, head.fitted, old))
        # The first rank's verdict holds for all: they must draft alike, to the last bit.
        verdict = on_all(lambda: (None, call(Refitter.judge, scores, old)))[1][0]
        fitted = fitted if verdict.takes_sketch else None
        layer = with_offset(head.output, verdict.numbers)

        def arranged() -> tuple[list[Tensor], None]:
            if fitted is None and layer is head.output:
                return [], None
            tensors = call(Refitter.arranged, fitted or head.fitted, verdict.numbers)
            return _pinned(tensors) if layer.device.type == "cuda" else tensors, None

        tensors = on_all(arranged)[0]
        is_new = verdict.takes_sketch or verdict.numbers != old
        return Refit(verdict, is_new, (layer, fitted or head.fitted, tensors) if tensors else None)

    def _on_host(self, version: int, function: Callable[..., Any], *args: Any) -> Any:
        return (self._process or self._start_process(version)).call(function, *args)

    def _start_process(self, version: int) -> HostProcess[Refitter]:
        output = self._head.output
        with self._reading, self._streams.stream(self._stream):
            if version != self._version:
                raise RdkError("the weights have changed")
            self._process = HostProcess(self._refitter(output.map(_to_host)), output.device)
            return self._process


def _pinned(tensors: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(x, device="cpu", pin_memory=True).copy_(x) for x in tensors]


def _to_host(tensor: Tensor) -> Tensor:
    """In small pinned pieces, between which the engine's own copies get their turn."""
    if not tensor.is_cuda:
        return tensor.cpu()
    source = tensor.contiguous().view(-1).view(torch.uint8)
    moved = torch.empty_like(source, device="cpu")
    pinned = torch.empty(_PIECE, dtype=torch.uint8, device="cpu", pin_memory=True)
    for piece, place in zip(source.split(_PIECE), moved.split(_PIECE), strict=True):
        place.copy_(pinned[: len(piece)].copy_(piece))
    return moved.view(tensor.dtype).view(tensor.shape)


def _on_all(ranks: Ranks, work: Callable[[], tuple[Kept, Shared]]) -> tuple[Kept, list[Shared]]:
    """`work` gives something to keep and something to share. A rank that fails still meets the
    others, who would else wait for it."""
    try:
        (kept, shared), error = work(), None
    except Exception as failure:
        error = described(failure)
    everyone = ranks.gather((error, None if error else shared))
    if errors := [error for error, _ in everyone if error]:
        raise RdkError(errors[0])
    return kept, [cast(Shared, part) for _, part in everyone]
