"""What an engine's folder provides: an adapter inside the server, and a launcher outside it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, cast

from rdk.arguments import one_of
from rdk.store.bundle import Bundle
from rdk.store.manifest import Models, Serving

if TYPE_CHECKING:  # `rdk show` prints each engine's line without torch
    from torch import Tensor

    from rdk.heads.head import Head
    from rdk.output_layer import OutputLayer

LAUNCHERS = {"sglang": "rdk.sglang.launcher"}

Batch = list[tuple[list[int], dict[str, Any]]]  # each request's ids and sampling parameters


@dataclass(frozen=True)
class Options:
    """What a user asks of RDK in a server, whatever the engine calls it."""

    bundle: str | None = None
    method: str | None = None
    probs: str | None = None
    record: str | None = None
    token_map: str | None = None

    @property
    def head(self) -> str | None:
        """The head that drafts, or None for the engine's own."""
        implied = {"sketch": self.bundle, "prior": self.probs, "pruned": self.token_map or None}
        given = (name for name, value in implied.items() if value is not None)
        return next(given, None) if self.method is None else self.method


class Engine(Protocol):
    """One rank of a server, when its drafter has weights and no graph is captured yet."""

    models: Models
    serving: Serving
    steps: int
    topk: int
    draft_revision: str | None
    is_first_rank: bool

    def output_layer(self) -> OutputLayer:
        """The drafter's head, or this rank's shard of it."""

    def draft_with(self, head: Head) -> None: ...

    def after_weight_updates(self, hook: Callable[[], str | None]) -> None:
        """What `hook` returns is added to the update's reply."""

    def watch_drafts(
        self, on_states: Callable[[int, Tensor], None], on_cycle: Callable[[list[str]], None]
    ) -> None:
        """`on_states(depth, [requests, n, d])` may run inside a CUDA graph, with padding at the
        end. `on_cycle` gets the ids of the real requests, once the states of all depths are in."""

    def watch_requests(
        self,
        on_answer: Callable[[list[int]], None],
        on_idle: Callable[[], None],
        on_flush: Callable[[], None],
    ) -> None:
        """`on_flush` is also called as the server stops."""


@dataclass(frozen=True)
class Told:
    """What an engine's flags say, as far as that matters before it starts."""

    model: str | None
    tokenizer: str | None
    kind: str | None  # of drafter
    trust_remote_code: bool
    head_flag: str | None  # the first that chooses a head


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    cycles: int  # 0 without speculation


class Launcher(Protocol):
    """A module. It imports neither torch nor its engine."""

    NAME: str
    JOB: str  # the module that runs the engine for `process.run_job`

    def read(self, flags: Sequence[str]) -> Told: ...

    def model_flags(self, models: Models, serving: Serving) -> list[str]: ...

    def device_flags(self, kind: str, index: int | None, dtype: str | None) -> list[str]: ...

    def head_flags(self, options: Options, flags: Sequence[str]) -> list[str]:
        """What `flags` need beside them for these options."""

    def serve_line(self, bundle: Bundle) -> str: ...


def launcher_of(name: str = "sglang") -> Launcher:
    return cast(Launcher, importlib.import_module(LAUNCHERS[one_of(LAUNCHERS, "engine", name)]))
