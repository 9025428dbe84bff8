"""What an engine's folder provides: an adapter inside the server, and a launcher outside it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, cast

from rdk.arguments import one_of
from rdk.store.bundle import Bundle, open_bundle
from rdk.store.manifest import Models, Serving

if TYPE_CHECKING:  # `rdk show` prints each engine's line without torch
    from torch import Tensor

    from rdk.heads.head import Head
    from rdk.kernels.context import Context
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
        if self.method is not None:
            return self.method
        if self.bundle is not None:
            return open_bundle(self.bundle).about.best_head
        return "prior" if self.probs is not None else "pruned" if self.token_map else None


@dataclass(frozen=True)
class Cycle:
    """Of a batch's real requests, once the target has verified their drafts."""

    requests: list[str]  # their ids
    chosen: Tensor  # [B]: the target's token in the place of each draft's first
    context: Context  # with all tokens up to the next draft


class Engine(Protocol):
    """One rank of a server, when its drafter has weights and no graph is captured yet."""

    models: Models
    serving: Serving
    steps: int
    topk: int
    draft_revision: str | None
    is_first_rank: bool
    samples_drafts: bool  # whether they are drawn from the head's distribution

    def output_layer(self) -> OutputLayer:
        """The drafter's head, or this rank's shard of it."""

    def draft_with(self, head: Head) -> None:
        """If the head `takes_context`, each call is `given` its requests' tokens."""

    def after_weight_updates(self, hook: Callable[[], str | None]) -> None:
        """What `hook` returns is added to the update's reply."""

    def watch_drafts(
        self, on_states: Callable[[int, Tensor], None], on_cycle: Callable[[Cycle], None]
    ) -> None:
        """`on_states(depth, [requests, n, d])` may run inside a CUDA graph, with padding at the
        end. Depth 0 comes last, as it begins the next draft, and then `on_cycle`."""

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
