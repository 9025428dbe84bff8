"""Workers whose `draft_forward` loops over one model, and grows a tree or a chain."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from rdk.kernels.choice import kernels_for
from rdk.serving.hooks import after, around
from rdk.sglang.workers.stepwise import Stepwise


class Tree(Stepwise):
    steps_ahead: int  # of a draft's steps, those that end the cycle before

    def __init__(self, worker: Any, module: ModuleType) -> None:
        super().__init__(worker, [worker.draft_worker.draft_runner])
        self._grow = kernels_for(self.device).grow
        self._depth: int | None = None  # of the next states, inside the loop
        self._picks: Tensor | None = None
        around(worker.draft_worker, "draft_forward", self._loop)
        after(module, "select_top_k_tokens", self._selected)

    def _loop(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._depth = self.steps_ahead
        try:
            return original(*args, **kwargs)
        finally:
            self._depth = self._branch = self._picks = None

    def _selected(self, result: Any, step: int, *args: Any, **kwargs: Any) -> None:
        self._picks = result[3][2] if step and self.topk > 1 else None

    def _begin_step(self, model: int, ids: Tensor, batch: Any) -> None:
        if self._depth:
            first = self.topk + self.topk**2 * (self._depth - 2)
            self._branch = self._grow(self._branch, ids, self._picks, first)

    def _report(self, hidden: Tensor) -> None:
        if (depth := self._depth) is None:
            return
        states = hidden if depth else hidden[:: self.topk]  # a root, k times over
        self._runtime.note(states, self._context(self._branch))
        self._depth = depth + 1
