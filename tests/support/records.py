"""Records, as a server writes them."""

import time

import torch

from rdk.output_layer import OutputLayer
from rdk.serving.engine import Options
from rdk.serving.tap import without_context
from rdk.stats.traffic import entry_of
from rdk.store.record import read_record
from tests.support.mock_engine import MockEngine


def states(count, seed=0):
    return torch.randn(count, 64, generator=torch.Generator().manual_seed(seed))


def small_head():
    return OutputLayer.of(states(512, seed=99))


def server(folder, bundle=None, **changes):
    return MockEngine(Options(bundle, record=str(folder)), small_head(), **changes)


def entry(states, counts=None):
    """What a server saves of one request, at whose states the target chose token 1."""
    ones = torch.ones(len(states), dtype=torch.int32)
    return entry_of([without_context(states, ones) | {"requests": ones}], counts or {})


def recorded(folder):
    """How many states a record has, and how many tokens of answers."""
    whole = read_record(folder).calibration.whole
    return int(whole.drafter.count), int(whole.counts.sum())


def wait_until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)
