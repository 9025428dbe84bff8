"""Serving speed: tokens in a cycle, over the measured head's time and the modelled rest."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.drafters.kinds import SMALL, TreeShape, kind_named
from rdk.drafters.outline import Outline
from rdk.errors import RdkError, RdkWarning
from rdk.evaluate.cards import HOST, Card
from rdk.evaluate.cycle import Cycle
from rdk.evaluate.intervals import RESAMPLES, Draws, ratio
from rdk.evaluate.results import Row
from rdk.evaluate.timer import ROUNDS, device_name, microseconds, rounds
from rdk.heads.full import FullHead
from rdk.heads.head import Head, guesses
from rdk.heads.pruned import PrunedHead
from rdk.heads.remapped import Remapped
from rdk.kernels.choice import times
from rdk.kernels.context import Context
from rdk.models.source import ModelSource
from rdk.models.stack import Stack
from rdk.output_layer import OutputLayer
from rdk.store.manifest import Models

_DOUBT = 0.2  # the standard deviation of the modelled time's logarithm
_EAGER_LAYER = 300  # microseconds that a layer's calls take with no graph to replay


def cycle_of(
    models: Models, shape: TreeShape, batch: int, context: int, output: OutputLayer
) -> Cycle:
    """On the device of the drafter's `output`, with requests of `context` tokens."""
    kind = models.algorithm or SMALL
    try:
        outline = Outline.of(models.target, models.draft, kind)
        stacks = outline.target_stack(context), outline.drafter_stack(context)
    except RdkError as error:
        target = _usual_stack(models.target, output.vocab_size)
        one_layer = Stack(1, 12 * output.dim**2, 24 * output.dim**2)
        stacks = target, _usual_stack(models.draft or models.target) if kind == SMALL else one_layer
        message = f"speed is estimated for layers of the usual proportions, as {error}"
        warnings.warn(message, RdkWarning, stacklevel=2)
    card = _card(output.device, output.dtype)
    return Cycle(card, *stacks, shape, kind_named(kind).is_block, batch, context)


def _usual_stack(name: str, head_rows: int = 0) -> Stack:
    """For a config whose fields only transformers can read."""
    config = ModelSource(name).runnable_config.get_text_config()
    layers, dim = (getattr(config, key, None) or 1 for key in ("num_hidden_layers", "hidden_size"))
    weights = dim * (12 * dim * layers + head_rows)
    return Stack(layers, weights, 2 * weights)


@functools.cache
def _card(device: torch.device, dtype: torch.dtype) -> Card:
    """From its data sheet, or else from a matmul. A weight counts as 2 bytes in any dtype."""
    name, is_gpu = device_name(device), device.type == "cuda"
    if card := Card.known_as(name):
        return replace(card, name=name)
    weight = torch.ones(65536 if is_gpu else 4096, 4096, device=device, dtype=dtype)
    many = 1024 if is_gpu else 64
    steps = (functools.partial(F.linear, weight[:rows], weight) for rows in (1, many))
    reading, computing = (microseconds(step, device, 3) for step in steps)
    card = Card(name, 2 * weight.numel() / reading, 2 * weight.numel() * many / computing)
    return replace(card, host=HOST) if is_gpu else replace(card, layer=_EAGER_LAYER)


def time_heads(
    rows: Sequence[Row], heads: Sequence[Head], states: Tensor, text: Tensor, cycle: Cycle
) -> None:
    """Fill in each row's cost, for a draft pass on some of these states after this text."""
    states = states[torch.arange(cycle.head_rows) % len(states)].to(heads[0].output.dtype)
    context = Context.of(text.to(states.device).expand(cycle.batch, -1))
    context = replace(context, is_block=cycle.is_block)
    steps = [_step(head.given(context), states, cycle.shape.topk) for head in heads]
    timed = rounds(steps, states.device, cycle.target.bytes)
    for row, head, timings in zip(rows, heads, timed, strict=True):
        row.bytes, row.timings = head.bytes_per_step, timings
        row.microseconds = float(np.median(timings))


def _step(head: Head, states: Tensor, topk: int) -> Callable[[], object]:
    """An engine's own heads need no softmax for a chain, and are not charged for one."""
    own = head.inner if isinstance(head, Remapped) else head
    if topk > 1 or type(own) not in (FullHead, PrunedHead):
        return functools.partial(guesses, head, states, topk)
    rows = own.rows if isinstance(own, PrunedHead) else own.output.weight
    return lambda: times(states, rows).argmax(-1)


@dataclass(frozen=True)
class Speed:
    cycle: Cycle
    metric: str
    full: Row

    def over_full(self, row: Row, own: dict[str, Draws], full: dict[str, Draws]) -> Draws:
        return (
            ratio(self._length(own), self._length(full)) * self._time(self.full) / self._time(row)
        )

    def _time(self, row: Row) -> Draws:
        """Each resampling has its own rounds of timing and its own error, the same for all rows."""
        random = np.random.default_rng(1)
        some = np.array(row.timings)[random.integers(ROUNDS, size=(RESAMPLES, ROUNDS // 2 + 1))]
        head = np.append(np.median(row.timings), np.median(some, 1))
        distinct, which = np.unique(head, return_inverse=True)
        whole = np.array([self.cycle.whole(time) for time in distinct])[which]
        error = np.append(0, random.lognormal(0, _DOUBT, RESAMPLES) - 1)
        return np.asarray(whole + error * self.cycle.whole(0))

    def _length(self, figures: dict[str, Draws]) -> Draws:
        """As decoded, or from the trace, or else of a chain whose steps succeed independently."""
        for name in ("accept_length", "expected_length"):
            if name in figures and np.isfinite(figures[name][0]):
                return figures[name]
        steps = np.arange(self.cycle.shape.steps + 1)
        return np.asarray(np.power.outer(figures[self.metric] / 100, steps).sum(1))
