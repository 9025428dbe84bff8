"""The hooks through which RDK sees a server's idle time, weights and answers, and reports."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rdk.serving.hooks import after, ahead_of, around
from rdk.serving.runtime import Runtime

_WEIGHT_UPDATES = (
    *(f"update_weights_from_{source}" for source in ("disk", "distributed", "tensor", "ipc")),
    "end_weight_update",
)


def status(scheduler: Any, runtime: Runtime) -> None:
    def at_start(info: dict[str, Any]) -> None:
        info["rdk"] = {key: runtime.status.to_json()[key] for key in ("head", "rank", "bundle")}

    def live(reply: Any, *_: object) -> None:
        reply.internal_state["rdk"] = runtime.status.to_json()

    after(scheduler, "get_init_info", at_start)
    after(scheduler, "get_internal_state", live)


def weights(scheduler: Any, runtime: Runtime) -> None:
    from sglang.srt.managers.scheduler_components import weight_updater

    def amend(reply: Any, *_: object) -> None:
        if remark := runtime.weights_changed():
            reply.message = f"{reply.message} {remark}"

    manager = weight_updater.SchedulerWeightUpdaterManager
    for name in (*_WEIGHT_UPDATES, "release_memory_occupation"):
        ahead_of(manager, name, _on_drafting_stream(scheduler, runtime.weights_changing))
    for name in _WEIGHT_UPDATES:
        after(manager, name, amend)


def idling(scheduler: Any, runtime: Runtime) -> None:
    ahead_of(scheduler, "on_idle", _on_drafting_stream(scheduler, lambda: runtime.idle()))


def _on_drafting_stream(scheduler: Any, work: Callable[[], None]) -> Callable[[], None]:
    def there() -> None:
        with scheduler.device_module.stream(scheduler.forward_stream):
            work()

    return there


def answers(scheduler: Any, runtime: Runtime, is_traffic: Callable[[Any], bool]) -> None:
    """For the record, which is also saved on a flush and as the server stops."""
    sigterm, on_flush = _Sigterm(), _on_drafting_stream(scheduler, runtime.flush)

    def processing(original: Any, batch: Any, *args: object, **kwargs: object) -> None:
        with sigterm.deferred():  # the answers leave here, and a signal may follow at once
            original(batch, *args, **kwargs)
            for request in filter(is_traffic, batch.reqs):
                tokens = (
                    request.output_ids_through_stop if request.finished() else request.output_ids
                )
                if new := list(tokens[(counted := getattr(request, "_rdk_counted", 0)) :]):
                    request._rdk_counted = counted + len(new)
                    runtime.answered(new)

    def serving(original: Callable[[], None]) -> None:
        signal.signal(signal.SIGTERM, sigterm)
        try:
            original()
        except (KeyboardInterrupt, SystemExit):  # after any other, the device may hang
            on_flush()
            raise
        on_flush()

    around(scheduler, "process_batch_result", processing)
    around(runtime, "idle", sigterm.deferred()(lambda original: original()))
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
