"""--speculative-rdk-record: the states that drafting really visits, from live traffic."""

import logging
import time
import zlib
from pathlib import Path

import torch
from torch import Tensor

from rdk.files import model_reference
from rdk.records import RecordWriter
from rdk.sglang.internals import Server
from rdk.stats.recorder import Recorder

logger = logging.getLogger(__name__)

_WATCHED = 64  # requests at the front of a batch
_PER_CYCLE = 4  # of those, in turn, so that the cost does not grow with the batch
_IDLE_SECONDS, _BUSY_SECONDS = 10, 300  # between two saves


def start_recording(folder: Path, server: Server) -> None:
    output = server.output_layer(whole=True)  # every rank must take part in gathering it
    if not server.is_first_rank:
        return
    models = {
        "target": model_reference(server.target),
        "draft": model_reference(server.draft),
        "algorithm": server.algorithm,
    }
    recording = _Recording(
        server, RecordWriter(folder, output, models), Recorder(output.weight, output.vocab_size)
    )
    server.watch_drafts(recording.on_states, recording.on_cycle)
    server.watch_requests(
        recording.recorder.add_tokens,
        lambda: recording.save(_IDLE_SECONDS),
        lambda: recording.save(0),
    )


class _Recording:
    def __init__(self, server: Server, writer: RecordWriter, recorder: Recorder) -> None:
        self.recorder, self._writer, self._topk = recorder, writer, server.topk
        # Graphs write here, and the host copies out the rows of real requests alone.
        self._tap = recorder.new_buffer(_WATCHED, 1 + (server.steps - 1) * server.topk)
        self._turn = 0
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
        if not self.recorder.changed or time.monotonic() - self._saved_at < interval:
            return
        self._saved_at = time.monotonic()
        torch.get_device_module(self._tap.device).synchronize()  # drafting has a stream of its own
        try:
            self._writer.save(self.recorder.gathered())
        except OSError as error:  # a full disk must not take the server down
            self.recorder.changed = True
            logger.error("RDK could not save its record: %s", error)
