"""Which of a drafting engine's states are recorded, and when they are saved."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import cycle as endlessly
from pathlib import Path

import torch

from rdk.errors import RdkError
from rdk.models.marks import marks_of
from rdk.serving.engine import Cycle, Engine
from rdk.serving.tap import WATCHED, Lessons, Tap
from rdk.stats.accumulator import Accumulator
from rdk.stats.calibration import Calibration
from rdk.store.record import RecordManifest, RecordWriter

logger = logging.getLogger(__name__)

_PER_CYCLE = 4  # watched requests, in turn, so that the cost does not grow with the batch
_HELD_OUT = (False, True, False, False, False, False)  # by order of arrival, so two are enough
_IDLE, _BUSY = 10, 300  # seconds between two saves


def start_recording(folder: Path, engine: Engine, tap: Tap) -> "Recorder | None":
    """On the first rank."""
    own = engine.output_layer()
    # Every rank must take part.
    output = replace(own.whole(), target=None if own.target is None else own.target.whole())
    if not engine.is_first_rank:
        return None
    about = RecordManifest(
        models=engine.models,
        serving=engine.serving,
        vocab_size=output.vocab_size,
        shaping=output.transform,
        draft_marks=marks_of(engine.models.draft or engine.models.target, engine.draft_revision),
    )
    # The writer may need the head again. Joined from all ranks, it would crowd this one's card.
    writer = RecordWriter(folder, output.to("cpu") if own.shard else output, about)
    accumulator = Accumulator(output.rows(torch.arange(1)), output.vocab_size)
    recorder = Recorder(accumulator, writer.save, tap)
    engine.watch_requests(accumulator.add_tokens, partial(recorder.save, _IDLE), recorder.save)
    return recorder


class Recorder:
    def __init__(
        self, accumulator: Accumulator, write: Callable[[Calibration], None], tap: Tap
    ) -> None:
        self.accumulator, self._write, self._tap = accumulator, write, tap.states
        self._turn, self._unsaved = 0, False
        self._saved_at = time.monotonic()
        turns = endlessly(_HELD_OUT)
        self._is_held_out = lru_cache(64 * WATCHED)(lambda request: next(turns))

    def on_cycle(self, cycle: Cycle, lessons: Lessons | None) -> None:
        start = self._turn if self._turn < min(len(cycle.requests), WATCHED) else 0
        rows = slice(start, start + _PER_CYCLE)
        self._turn = rows.stop
        for request, states in zip(cycle.requests[rows], self._tap[rows], strict=False):
            self.accumulator.add_states(states, self._is_held_out(request))
        if lessons:
            self.accumulator.add_lessons(lessons)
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
