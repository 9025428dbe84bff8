"""Putting RDK into an engine as it starts."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from rdk.errors import RdkError
from rdk.serving.engine import Engine, Options
from rdk.serving.room import room_for
from rdk.serving.runtime import Runtime

logger = logging.getLogger(__name__)


@contextmanager
def installed(options: Options, engine: Engine, size_cache: Callable[[], None]) -> Iterator[None]:
    """It has the KV cache sized around what RDK needs. The engine captures its graphs within."""
    rows, dim = engine.head_shape
    restores = options.learns and (options.head == "restored" or not options.is_auto)
    rows = max(rows, engine.target_rows * restores)
    held, passing = room_for(rows, dim) if options.learns else (0, 0)
    spare = [torch.empty(held + passing, dtype=torch.uint8, device=engine.device)]
    if options.learns:
        logger.info("RDK sets aside %.0f MB to hold and refit its head", (held + passing) / 1e6)
    size_cache()
    _release(spare, engine.device)
    before = _allocated(engine.device)
    engine.attach(runtime := Runtime(options, engine))
    # Some engines size the cache once more, after the graphs.
    still_to_come = max(held - (_allocated(engine.device) - before), 0) + passing
    _release(spare, engine.device)  # with what the fit has left in torch's cache
    spare.append(torch.empty(still_to_come, dtype=torch.uint8, device=engine.device))
    yield
    _release(spare, engine.device)
    if (states := runtime.rehearse()) is not None and not engine.probe(states):
        raise RdkError("the drafter's last step does not go through RDK's head")


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def _release(spare: list[torch.Tensor], device: torch.device) -> None:
    """To the driver: other streams than this one could not reuse it from torch's cache."""
    spare.clear()
    if device.type == "cuda":
        torch.cuda.empty_cache()
