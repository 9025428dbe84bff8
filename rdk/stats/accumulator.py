"""Statistics of states that come a few at a time, without waiting for the device."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rdk.stats.calibration import Calibration
from rdk.stats.moments import Moments
from rdk.stats.statistics import Statistics

_STAGED = 4096  # rows for each update of the covariance
_LOOSE = 256  # lessons for each update of their sample


class Accumulator:
    def __init__(self, like: Tensor, vocab_size: int) -> None:
        self.changed = False
        self._like = like[:0].clone()
        self._staged = {held_out: self.new_buffer(_STAGED) for held_out in (False, True)}
        self._filled = {False: 0, True: 0}
        self._lessons: dict[bool, list[dict[str, Tensor]]] = {False: [], True: []}
        self._counts = np.zeros(vocab_size, dtype=np.int64)
        self._so_far = Calibration.empty(vocab_size)
        self._generator = torch.Generator(like.device)
        self._generator.seed()

    def new_buffer(self, *shape: int) -> Tensor:
        with torch.inference_mode(False):  # it is written under both modes
            return self._like.new_zeros(*shape, self._like.shape[1])

    def add_states(self, states: Tensor, held_out: bool) -> None:
        if self._filled[held_out] + len(states) > _STAGED:
            self._update(held_out)
        start = self._filled[held_out]
        self._staged[held_out][start : start + len(states)] = states
        self._filled[held_out] += len(states)
        self.changed = True

    def add_lesson(self, lesson: dict[str, Tensor], held_out: bool) -> None:
        """One row of `Calibration.lessons`, whose "ids" is the one token that the target chose."""
        self._lessons[held_out].append(lesson)
        if len(self._lessons[held_out]) == _LOOSE:
            self._learn(held_out)

    def add_tokens(self, tokens: list[int]) -> None:
        np.add.at(self._counts, [token for token in tokens if 0 <= token < len(self._counts)], 1)
        self.changed = True

    def take(self) -> Calibration:
        """All that came since the last call."""
        for held_out in (False, True):
            self._update(held_out)
            self._learn(held_out)
        taken, counts = self._so_far, torch.from_numpy(self._counts)
        self._so_far, self._counts = Calibration.empty(len(counts)), np.zeros_like(self._counts)
        self.changed = False
        return replace(taken, fit=replace(taken.fit, counts=counts))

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

    def _learn(self, held_out: bool) -> None:
        if lessons := self._lessons[held_out]:
            self._lessons[held_out] = []
            columns = {name: torch.stack([own[name] for own in lessons]) for name in lessons[0]}
            key = torch.rand(len(lessons), generator=self._generator, device=self._like.device)
            columns |= dict(key=key, probs=torch.ones_like(key)[:, None])
            columns |= dict(
                hidden=columns["hidden"].nan_to_num(), ids=columns["ids"].int()[:, None]
            )
            self._so_far = self._so_far.with_lessons(held_out, **columns)
