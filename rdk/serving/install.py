"""Putting the head, and the recorder, into an engine as it starts."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from rdk.errors import RdkError
from rdk.heads.head import Head
from rdk.kernels.context import WINDOW
from rdk.serving.chosen_head import chosen_head
from rdk.serving.engine import Cycle, Engine, Options
from rdk.serving.monitor import start_monitor
from rdk.serving.recorder import start_recording
from rdk.serving.room import room_for
from rdk.serving.tap import Tap

logger = logging.getLogger(__name__)


@contextmanager
def installed(options: Options, engine: Engine, size_cache: Callable[[], None]) -> Iterator[None]:
    """It has the KV cache sized around what RDK needs. The engine captures its graphs within."""
    held, passing = room_for(*engine.head_shape) if options.learns else (0, 0)
    spare = [torch.empty(size, dtype=torch.uint8, device=engine.device) for size in (held, passing)]
    if options.learns:
        logger.info("RDK sets aside %.0f MB to hold and refit its head", (held + passing) / 1e6)
    size_cache()
    spare.clear()
    before = _allocated(engine.device)
    probe = _install(options, engine)
    # Some engines size the cache once more, after the graphs.
    still_to_come = max(held - (_allocated(engine.device) - before), 0) + passing
    spare.append(torch.empty(still_to_come, dtype=torch.uint8, device=engine.device))
    yield
    spare.clear()
    if options.learns and engine.device.type == "cuda":
        torch.cuda.empty_cache()  # a refit has a stream of its own, which cannot reuse that block
    probe()


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def _install(options: Options, engine: Engine) -> Callable[[], None]:
    """Returns what must be done once the graphs are captured."""
    name, output = options.head, engine.output_layer()
    head = None if name is None else _draft_with(name, options, engine)
    teaches = options.learns or options.record is not None
    steps = max(engine.steps if teaches else min(engine.steps, 2), 1)
    tap = Tap(output, steps, engine.topk, engine.steps_ahead)
    recorder = None
    if options.record is not None:
        recorder = start_recording(Path(options.record), engine, tap)
        logger.info("RDK records the drafter's states in %s", options.record)
    monitor = None if head is None else start_monitor(head, options, engine, tap)
    unproven = head is not None

    def on_cycle(cycle: Cycle) -> None:
        nonlocal unproven
        if unproven:
            tap.check_written(engine.steps if engine.fixed_shape else 1)
            logger.info("RDK's probe: the engine's own drafts pass through the %s head", name)
            unproven = False
        lessons = tap.lessons(cycle) if recorder or options.learns else None
        if recorder:
            recorder.on_cycle(cycle, lessons)
        if monitor:
            monitor.on_cycle(cycle, lessons)

    engine.watch_drafts(tap.on_states, on_cycle, with_context=teaches)

    def probe() -> None:
        if monitor is not None:
            if not engine.probe(monitor.rehearse()):
                raise RdkError("the drafter's last step does not go through RDK's head")
            tap.mark()

    return probe


def _draft_with(name: str, options: Options, engine: Engine) -> Head:
    engine.draft_with(head := chosen_head(name, options, engine))
    logger.info("RDK drafts with the %s head: %.1f MB a step", name, head.bytes_per_step / 1e6)
    if (restored := len(head.output) - len(head.weight)) or head.takes_context:
        back = WINDOW * head.takes_context
        logger.info("RDK restores %d rows here, and looks %d tokens back", restored, back)
    if (shard := head.output.shard) is not None:
        logger.info("RDK scans %d of the head's %d rows here", len(head.weight), shard.total)
    return head
