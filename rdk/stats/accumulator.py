"""Statistics of states that come a few at a time, without waiting for the device."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rdk.stats.calibration import Calibration
from rdk.stats.moments import Moments
from rdk.stats.reservoir import Reservoir
from rdk.stats.statistics import Statistics

_STAGED = 4096  # rows for each update of the covariance
_LOOSE = 32  # batches of lessons for each update of their samples


class Accumulator:
    def __init__(self, like: Tensor, vocab_size: int) -> None:
        self.changed = False
        self._like = like[:0].clone()
        self._staged = {held_out: self._new_buffer() for held_out in (False, True)}
        self._filled = {False: 0, True: 0}
        self._lessons: list[dict[str, Tensor]] = []
        self._counts = np.zeros(vocab_size, dtype=np.int64)
        self._so_far = Calibration.empty(vocab_size)
        self._generator = torch.Generator(like.device)
        self._generator.seed()

    def _new_buffer(self) -> Tensor:
        with torch.inference_mode(False):  # it is written under both modes
            return self._like.new_zeros(_STAGED, self._like.shape[1])

    def add_states(self, states: Tensor, held_out: bool) -> None:
        if self._filled[held_out] + len(states) > _STAGED:
            self._update(held_out)
        start = self._filled[held_out]
        self._staged[held_out][start : start + len(states)] = states
        self._filled[held_out] += len(states)
        self.changed = True

    def add_lessons(self, lessons: dict[str, Tensor]) -> None:
        """As `serving.tap` gives them."""
        self._lessons.append(lessons)
        if len(self._lessons) == _LOOSE:
            self._learn()

    def add_tokens(self, tokens: list[int]) -> None:
        np.add.at(self._counts, [token for token in tokens if 0 <= token < len(self._counts)], 1)
        self.changed = True

    def take(self) -> Calibration:
        """All that came since the last call."""
        for held_out in (False, True):
            self._update(held_out)
        self._learn()
        taken, counts = self._so_far, torch.from_numpy(self._counts)
        self._so_far, self._counts = Calibration.empty(len(counts)), np.zeros_like(self._counts)
        self.changed = False
        lessons, trials = _real(taken.lessons), _real(taken.trials)
        return replace(taken, fit=replace(taken.fit, counts=counts), lessons=lessons, trials=trials)

    def _update(self, held_out: bool) -> None:
        rows = self._staged[held_out][: self._filled[held_out]].nan_to_num(0, 0, 0)
        self._filled[held_out] = 0
        # Most GPUs are slow in float64, so only the running sums use it.
        moments = Moments.joint(rows, torch.float32)
        added = replace(Statistics.empty(len(self._counts)), drafter=moments)
        if held_out:
            keys = torch.rand(len(rows), generator=self._generator, device=rows.device)
            sample = self._so_far.held_out.adding(key=keys, hidden=rows)
            self._so_far = replace(self._so_far, rest=self._so_far.rest + added, held_out=sample)
        else:
            self._so_far = replace(self._so_far, fit=self._so_far.fit + added)

    def _learn(self) -> None:
        """Picking rows would wait for the device, so those that do not belong get the last key."""
        if not (batches := self._lessons):
            return
        self._lessons = []
        columns = {name: torch.cat([own[name] for own in batches]) for name in batches[0]}
        ids, held = columns["ids"], columns.pop("held_out")
        keys = torch.rand(len(ids), generator=self._generator, device=ids.device)
        columns |= dict(ids=ids[:, None], probs=torch.ones_like(keys)[:, None])
        columns |= dict(hidden=columns["hidden"].nan_to_num())
        for held_out in (False, True):
            key = keys.where((ids >= 0) & (held == held_out), torch.inf)
            self._so_far = self._so_far.with_lessons(held_out, key=key, **columns)


def _real(sample: Reservoir) -> Reservoir:
    count = int(sample["key"].isfinite().sum()) if len(sample) else 0
    return Reservoir(sample.size, {k: x[:count] for k, x in sample.columns.items() if count})
