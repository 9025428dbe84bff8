"""What an engine's folder provides: an adapter inside the server, and a launcher outside it."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from rdk.arguments import one_of
from rdk.store.bundle import Bundle, open_bundle
from rdk.store.manifest import MANIFEST, Models, Serving

if TYPE_CHECKING:  # `rdk show` prints each engine's line without torch
    import torch
    from torch import Tensor

    from rdk.drafters.kinds import TreeShape
    from rdk.drafters.outline import Outline
    from rdk.output_layer import OutputLayer
    from rdk.serving.runtime import Runtime

LAUNCHERS = {"sglang": "rdk.sglang.launcher", "vllm": "rdk.vllm.launcher"}
AUTO = "auto"  # in the place of a bundle

Batch = list[tuple[list[int], dict[str, Any]]]  # each request's ids and sampling parameters


@dataclass(frozen=True)
class Options:
    """What a user asks of RDK in a server, whatever the engine calls it."""

    bundle: str | None = None
    method: str | None = None
    probs: str | None = None
    record: str | None = None
    token_map: str | None = None
    refit: bool = False

    @property
    def is_auto(self) -> bool:
        """A bundle in a folder of that name is still a bundle."""
        return self.bundle == AUTO and not Path(AUTO, MANIFEST).exists()

    @property
    def learns(self) -> bool:
        return self.refit or self.is_auto

    @property
    def head(self) -> str | None:
        """The head that drafts, or None for the engine's own."""
        if self.method is not None:
            return self.method
        if self.is_auto:
            return "boosted"
        if self.bundle is not None:
            return open_bundle(self.bundle).about.best_head
        return "prior" if self.probs is not None else "pruned" if self.token_map else None


class Engine(Protocol):
    """One rank of a server. `slots` and its methods can be used once its KV cache is sized."""

    models: Models
    serving: Serving
    device: torch.device
    ranks: list[int]  # torch.distributed's, of the processes that share this drafter
    head_shape: tuple[int, int]  # the most rows of the drafter's head on this rank, and their width
    target_rows: int  # those of the target's head
    draft_revision: str | None
    samples_drafts: bool  # whether they are drawn from the head's distribution
    has_metrics: bool  # whether this rank's prometheus_client series get served

    @property
    def slots(self) -> int:
        """How many requests it can hold."""

    def output_layer(self) -> OutputLayer:
        """The drafter's head, or this rank's shard of it."""

    def attach(self, runtime: Runtime) -> None:
        """Tell it of every event from now on, and draft with its head if it has one."""

    def probe(self, states: Tensor) -> bool:
        """Whether the drafter's last step, run on these [M, d] states, gives what our head did."""


@dataclass(frozen=True)
class Told:
    """What an engine's flags say, as far as that matters before it starts."""

    model: str | None
    tokenizer: str | None
    kind: str | None  # of drafter
    trust_remote_code: bool
    head_flag: str | None  # the first that chooses a head
    batch: int | None = None  # the most requests at a time


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    cycles: int  # 0 without speculation
    seconds: float | None = field(default=None, compare=False)  # from its first token to its last


class Launcher(Protocol):
    """A module. It imports neither torch nor its engine."""

    NAME: str
    MODEL_FLAG: str
    BATCH_FLAG: str
    JOB: str  # the module that runs the engine for `process.run_job`

    def read(self, flags: Sequence[str]) -> Told: ...

    def model_flags(self, models: Models, serving: Serving) -> list[str]: ...

    def device_flags(self, kind: str, index: int | None, dtype: str | None) -> list[str]: ...

    def head_flags(self, options: Options, flags: Sequence[str]) -> list[str]:
        """What `flags` need beside them for these options."""

    def context_length(self, flags: Sequence[str]) -> int | None:
        """If the flags set one."""

    def sampling_flags(self, kind: str) -> list[str]:
        """That have drafts drawn, and verified by rejection sampling. Empty if it has none."""

    def without_drafter(self, flags: Sequence[str]) -> list[str]: ...

    def served_shape(self, pair: Outline, shape: TreeShape) -> TreeShape:
        """The nearest to `shape` that it drafts with RDK's head. An `RdkError` says why not."""

    def serve_command(
        self, models: Models, serving: Serving, options: Options, more: Sequence[str] = ()
    ) -> str:
        """For a shell. `more` are a user's own flags, which prevail."""

    def serve_line(self, bundle: Bundle) -> str: ...


def launcher_of(name: str = "sglang") -> Launcher:
    return cast(Launcher, importlib.import_module(LAUNCHERS[one_of(LAUNCHERS, "engine", name)]))
