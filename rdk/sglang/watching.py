"""The hooks through which RDK sees a server's results and requests."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rdk.serving.hooks import after, around


def results(
    scheduler: Any, on_accepted: Callable[[list[int]], None], on_idle: Callable[[], None]
) -> None:
    def processed(_: object, batch: Any, result: Any) -> None:
        if batch.reqs and batch.forward_mode.is_decode():
            rows = result.next_token_ids.view(len(batch.reqs), -1).tolist()
            runs = zip(rows, result.accept_lens.tolist(), strict=True)
            on_accepted([token for row, count in runs for token in row[: count - 1]])

    def idling(original: Callable[[], None]) -> None:
        with scheduler.device_module.stream(scheduler.forward_stream):
            on_idle()
        original()  # which may sleep

    after(scheduler, "process_batch_result", processed)
    around(scheduler, "on_idle", idling)


def requests(
    scheduler: Any,
    on_answer: Callable[[list[int]], None],
    on_idle: Callable[[], None],
    on_flush: Callable[[], None],
) -> None:
    sigterm = _Sigterm()

    def processing(original: Any, batch: Any, *args: object, **kwargs: object) -> None:
        with sigterm.deferred():  # the answers leave here, and a signal may follow at once
            original(batch, *args, **kwargs)
            for request in batch.reqs:
                # Overlapped scheduling shows a finished request once more.
                if request.finished() and not hasattr(request, "_rdk_counted"):
                    request._rdk_counted = True
                    on_answer(list(request.output_ids_through_stop))

    def serving(original: Callable[[], None]) -> None:
        signal.signal(signal.SIGTERM, sigterm)
        try:
            original()
        except (KeyboardInterrupt, SystemExit):  # after any other, the device may hang
            on_flush()
            raise
        on_flush()

    around(scheduler, "process_batch_result", processing)
    after(scheduler, "on_idle", sigterm.deferred()(lambda *_: on_idle()))
    after(scheduler, "flush_cache", sigterm.deferred()(lambda *_, **__: on_flush()))
    around(scheduler, "run_event_loop", serving)


class _Sigterm:
    """Turns the signal into an exit. Sent to a whole group, it would end this process unheard."""

    _holds, _came = 0, False

    def __call__(self, *_: object) -> None:
        self._came = True
        if not self._holds:
            sys.exit(128 + signal.SIGTERM)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
        if self._came:
            self()
