"""Records, as a server writes them."""

import torch

from rdk.serving.tap import without_context
from rdk.stats.traffic import entry_of


def entry(states, counts=None):
    """What a server saves of one request, at whose states the target chose token 1."""
    ones = torch.ones(len(states), dtype=torch.int32)
    return entry_of([without_context(states, ones) | {"requests": ones}], counts or {})
