"""Saving a server's lessons and its answers' token counts, from a thread of its own."""

import logging
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from threading import Event, Lock

from rdk.errors import RdkError
from rdk.models.marks import marks_of
from rdk.output_layer import OutputLayer
from rdk.serving.engine import Engine
from rdk.serving.host import HostProcess, described, in_thread
from rdk.serving.room import SAMPLED
from rdk.serving.tap import Lessons
from rdk.stats.traffic import entry_of
from rdk.store.record import RecordManifest, RecordWriter
from rdk.store.record_parts import is_crowded, merge_parts

logger = logging.getLogger(__name__)

_EVERY = 3  # seconds between two saves
_WAITING = 64  # batches of lessons, beyond which the oldest give way


def whole_head(engine: Engine) -> OutputLayer:
    """As a record keeps it. Every rank must take part."""
    own = engine.output_layer()
    whole = replace(own.whole(), target=None if own.target is None else own.target.whole())
    return whole.to("cpu") if own.shard else whole  # it would crowd the first rank's card


class Recorder:
    """On the first rank. If a save fails, as on a full disk, a later one makes up for it."""

    def __init__(self, folder: Path, output: OutputLayer, engine: Engine) -> None:
        drafter = engine.models.draft or engine.models.target
        about = RecordManifest(
            models=engine.models,
            serving=engine.serving,
            vocab_size=output.vocab_size,
            shaping=output.transform,
            draft_marks=marks_of(drafter, engine.draft_revision),
        )
        self._writer, self._device = RecordWriter(folder, output, about), engine.device
        self._shape = output.vocab_size, output.dim
        self._arrived: deque[Lessons] = deque(maxlen=_WAITING)
        self._answers: deque[list[int]] = deque()
        self._batches: list[Lessons] = []
        self._counts: Counter[int] = Counter()
        self._saving, self._closed = Lock(), Event()
        self.failure: str | None = None  # of the last save
        self.add, self.add_answer = self._arrived.append, self._answers.append
        self._thread = in_thread(self._keep_saving)

    def check(self) -> None:
        """Raises what has ended its thread."""
        if self._thread.done():
            self._thread.result()

    def save(self) -> None:
        with self._saving:
            try:
                while self._gather():
                    self._writer.append(entry_of(self._batches, self._counts))
                    self._batches, self._counts, self.failure = [], Counter(), None
            except (OSError, RdkError) as error:
                if self.failure is None:
                    logger.error("RDK cannot save its record, and will try again: %s", error)
                self.failure = described(error)

    def close(self) -> None:
        self._closed.set()

    def _gather(self) -> bool:
        """Enough for one file. Returns whether there is anything."""
        while self._answers:
            self._counts.update(self._answers.popleft())
        while self._arrived and sum(len(own["ids"]) for own in self._batches) < SAMPLED:
            self._batches.append(self._arrived.popleft())
        return bool(self._batches or self._counts)

    def _keep_saving(self) -> None:
        merge: Future[int] | None = None
        damaged = 0
        while not self._closed.wait(_EVERY):
            self.save()
            if merge is not None and merge.done():
                damaged, merge = merge.result(), None  # unmerged, the files would fill the disk
            if merge is None and self.failure is None and is_crowded(self._writer.folder, damaged):
                merge = in_thread(self._merge)

    def _merge(self) -> int:
        process = HostProcess(self._writer.folder, self._device)
        try:
            return process.call(merge_parts, *self._shape)
        finally:
            process.close()
