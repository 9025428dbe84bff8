"""Which of a drafting engine's states are recorded, and when they are saved."""

import logging
import time
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.kernels.choice import kernels_for
from rdk.models.marks import marks_of
from rdk.serving.engine import Cycle, Engine
from rdk.stats.accumulator import Accumulator
from rdk.stats.calibration import Calibration
from rdk.store.record import RecordManifest, RecordWriter

logger = logging.getLogger(__name__)

_WATCHED = 64  # requests at the front of a batch
_PER_CYCLE = 4  # of those, in turn, so that the cost does not grow with the batch
_IDLE, _BUSY = 10, 300  # seconds between two saves


def start_recording(folder: Path, engine: Engine) -> None:
    own = engine.output_layer()
    # Every rank must take part.
    output = replace(own.whole(), target=None if own.target is None else own.target.whole())
    if not engine.is_first_rank:
        return
    about = RecordManifest(
        models=engine.models,
        serving=engine.serving,
        vocab_size=output.vocab_size,
        shaping=output.transform,
        draft_marks=marks_of(engine.models.draft or engine.models.target, engine.draft_revision),
    )
    # The writer may need the head again. Joined from all ranks, it would crowd this one's card.
    writer = RecordWriter(folder, output.to("cpu") if own.shard else output, about)
    accumulator = Accumulator(output.weight, output.vocab_size)
    recorder = Recorder(accumulator, writer.save, engine.steps, engine.topk)
    engine.watch_drafts(recorder.on_states, recorder.on_cycle)
    engine.watch_requests(accumulator.add_tokens, partial(recorder.save, _IDLE), recorder.save)


class Recorder:
    def __init__(
        self, accumulator: Accumulator, write: Callable[[Calibration], None], steps: int, topk: int
    ) -> None:
        self.accumulator, self._write, self._topk = accumulator, write, topk
        # Graphs write here, and the host copies out the rows of real requests alone.
        self._tap = accumulator.new_buffer(_WATCHED, 1 + (steps - 1) * topk)
        self._turn, self._unsaved = 0, False
        self._match = kernels_for(self._tap.device).match
        self._open: dict[str, dict[str, Tensor]] = {}  # lessons that await the target's choice
        self._saved_at = time.monotonic()

    def on_states(self, depth: int, states: Tensor) -> None:
        states, start = states[:_WATCHED], depth and 1 + (depth - 1) * self._topk
        self._tap[: len(states), start : start + states.shape[1]] = states

    def on_cycle(self, cycle: Cycle) -> None:
        requests, chosen = cycle.requests, cycle.chosen.clone()
        for request, lesson in self._open.items():
            if request in requests:
                token = chosen[requests.index(request)]
                self.accumulator.add_lesson(lesson | {"ids": token}, _is_held_out(request))

        start = self._turn if self._turn < min(len(requests), _WATCHED) else 0
        rows = slice(start, start + _PER_CYCLE)
        self._turn, states = rows.stop, self._tap[rows][: len(requests[rows])]
        for request, own in zip(requests[rows], states, strict=True):
            self.accumulator.add_states(own, _is_held_out(request))
        context = replace(cycle.context, slots=cycle.context.slots[rows])
        matches = self._match(context, len(states))
        columns = zip(requests[rows], states[:, 0].clone(), *matches, strict=True)
        self._open = {r: dict(hidden=h, matches=m, evidence=e) for r, h, m, e in columns}
        self.save(_BUSY)

    def save(self, interval: float = 0) -> None:
        due = self.accumulator.changed or self._unsaved
        if not due or time.monotonic() - self._saved_at < interval:
            return
        self._unsaved = True  # until the write is known to be whole: a signal may cut it short
        self._saved_at = time.monotonic()
        torch.get_device_module(self._tap.device).synchronize()  # drafting has a stream of its own
        try:
            self._write(self.accumulator.take())
            self._unsaved = False
        except (OSError, RdkError) as error:  # a full disk must not take the server down
            logger.error("RDK could not save its record: %s", error)


def _is_held_out(request: str) -> bool:
    """Whole requests are: states of one text resemble each other."""
    return zlib.crc32(request.encode()) % 6 == 0
