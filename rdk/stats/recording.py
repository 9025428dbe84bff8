"""Which of a drafting engine's states are recorded, and when they are saved."""

import logging
import time
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.stats.gather import Gathered
from rdk.stats.recorder import Recorder

logger = logging.getLogger(__name__)

_WATCHED = 64  # requests at the front of a batch
_PER_CYCLE = 4  # of those, in turn, so that the cost does not grow with the batch
IDLE_SECONDS, _BUSY_SECONDS = 10, 300  # between two saves


class Recording:
    def __init__(
        self, recorder: Recorder, write: Callable[[Gathered], None], steps: int, topk: int
    ) -> None:
        self.recorder, self._write, self._topk = recorder, write, topk
        # Graphs write here, and the host copies out the rows of real requests alone.
        self._tap = recorder.new_buffer(_WATCHED, 1 + (steps - 1) * topk)
        self._turn, self._unsaved = 0, False
        self._saved_at = time.monotonic()

    def on_states(self, depth: int, states: Tensor) -> None:
        states, start = states[:_WATCHED], depth and 1 + (depth - 1) * self._topk
        self._tap[: len(states), start : start + states.shape[1]] = states

    def on_cycle(self, requests: list[str]) -> None:
        watched = min(len(requests), _WATCHED)
        for _ in range(min(watched, _PER_CYCLE)):
            self._turn = row = (self._turn + 1) % watched
            # Whole requests are held out: states of one text resemble each other.
            self.recorder.add_states(self._tap[row], zlib.crc32(requests[row].encode()) % 6 == 0)
        self.save(_BUSY_SECONDS)

    def save(self, interval: float) -> None:
        due = self.recorder.changed or self._unsaved
        if not due or time.monotonic() - self._saved_at < interval:
            return
        self._unsaved = True  # until the write is known to be whole: a signal may cut it short
        self._saved_at = time.monotonic()
        torch.get_device_module(self._tap.device).synchronize()  # drafting has a stream of its own
        try:
            self._write(self.recorder.take())
            self._unsaved = False
        except (OSError, RdkError) as error:  # a full disk must not take the server down
            logger.error("RDK could not save its record: %s", error)
