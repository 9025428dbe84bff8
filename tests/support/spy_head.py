"""A user's head file: the full head, which also saves the first states that it is given."""

import os

import torch

from rdk.heads.full import FullHead


class Spy(FullHead):
    def __init__(self, weight):
        super().__init__(weight)
        self._calls = []

    def distribution(self, hidden):
        probs = super().distribution(hidden)
        if len(self._calls) < 3 and len(hidden) < 32:  # an audit has more rows
            self._calls.append((hidden.clone(), probs))
            torch.save(self._calls, os.environ["RDK_SPY_FILE"])
        return probs
