"""The names of SGLang's scheduler that RDK relies on, behind the `Engine` protocol.

`plugin` has those of the server's arguments, `workers` those of each way of drafting, and
`watching` those of what happens while it serves.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from sglang.srt.runtime_context import get_model, get_observability, get_parallel, get_spec
from torch import Tensor

from rdk.errors import RdkError
from rdk.files import model_reference
from rdk.heads.head import Head
from rdk.output_layer import OutputLayer
from rdk.serving.engine import OnCycle, OnStates, Options
from rdk.serving.hooks import after, ahead_of, around
from rdk.serving.install import installed
from rdk.sglang import layers, watching
from rdk.sglang.flags import with_token_map
from rdk.sglang.workers.drafting import Drafting
from rdk.sglang.workers.families import family_for
from rdk.store.manifest import Models, Serving

_WEIGHT_UPDATES = (
    *(f"update_weights_from_{source}" for source in ("disk", "distributed", "tensor", "ipc")),
    "end_weight_update",
)


def init_model_worker(original: Callable[[], None], scheduler: Any, options: Options) -> None:
    """The step in which the scheduler loads its models and captures their graphs."""
    if getattr(get_model(), "is_startup_weight_load_overlap", False):
        raise RdkError("RDK's heads need the weights before graph capture, not loaded beside it")
    options = with_token_map(options, get_spec().speculative_token_map)
    family = family_for(get_spec())
    family.prepare(options)
    layers.keep_quantised()
    drafting: Drafting | None = None
    with ExitStack() as starting:

        def size_caches(original: Callable[[], None]) -> None:
            nonlocal drafting
            drafting = family.hooked_into(scheduler.draft_worker)
            starting.enter_context(installed(options, SGLangEngine(scheduler, drafting), original))

        around(scheduler, "init_memory_pools", size_caches)
        original()
        if drafting is None:
            raise RdkError("SGLang sized its caches by a path that RDK does not know")
        drafting.check_started()


class SGLangEngine:
    """See `serving.engine.Engine`."""

    def __init__(self, scheduler: Any, drafting: Drafting) -> None:
        spec, model = get_spec(), get_model()
        self._scheduler, self._drafting = scheduler, drafting
        paths = (model.model_path, spec.speculative_draft_model_path or model.model_path)
        self.models = Models(model_reference(paths[0]), model_reference(paths[1]), drafting.kind)
        self.steps, self.topk, self.device = drafting.steps, drafting.topk, drafting.device
        self.steps_ahead, self.samples_drafts = drafting.steps_ahead, drafting.samples_drafts
        tree = f"{self.steps}/{self.topk}/{spec.speculative_num_draft_tokens}"
        multi_layer: bool = spec.enable_multi_layer_eagle
        self.serving = Serving(tree, None, model.trust_remote_code, multi_layer=multi_layer)
        self.draft_revision: str | None = spec.speculative_draft_model_revision
        self.is_first_rank: bool = get_parallel().tp_rank == 0
        self.fixed_shape = not getattr(spec, "speculative_adaptive", False)
        self.has_metrics: bool = self.is_first_rank and get_observability().enable_metrics
        rows = drafting.vocab_size // get_parallel().tp_size
        self.head_shape: tuple[int, int] = rows, drafting.dim

    def output_layer(self) -> OutputLayer:
        return self._drafting.output_layer()

    def draft_with(self, head: Head) -> None:
        self._drafting.draft_with(head)

    def probe(self, states: Tensor) -> bool:
        return self._drafting.probe(states)

    def describe(self, hook: Callable[[], dict[str, Any]]) -> None:
        def at_start(info: dict[str, Any]) -> None:
            info["rdk"] = {key: hook()[key] for key in ("head", "rank", "bundle")}

        def live(reply: Any, *_: object) -> None:
            reply.internal_state["rdk"] = hook()

        after(self._scheduler, "get_init_info", at_start)
        after(self._scheduler, "get_internal_state", live)

    def watch_weights(self, before: Callable[[], None], changed: Callable[[], str | None]) -> None:
        from sglang.srt.managers.scheduler_components import weight_updater

        def amend(reply: Any, *_: object) -> None:
            if remark := changed():
                reply.message = f"{reply.message} {remark}"

        manager = weight_updater.SchedulerWeightUpdaterManager
        for name in (*_WEIGHT_UPDATES, "release_memory_occupation"):
            ahead_of(manager, name, before)
        for name in _WEIGHT_UPDATES:
            after(manager, name, amend)

    def watch_drafts(self, on_states: OnStates, on_cycle: OnCycle, with_context: bool) -> None:
        self._drafting.watch(on_states, on_cycle, with_context)

    def watch_results(
        self, on_accepted: Callable[[list[int]], None], on_idle: Callable[[], None]
    ) -> None:
        watching.results(self._scheduler, on_accepted, on_idle)

    def watch_requests(
        self,
        on_answer: Callable[[list[int]], None],
        on_idle: Callable[[], None],
        on_flush: Callable[[], None],
    ) -> None:
        watching.requests(self._scheduler, on_answer, on_idle, on_flush)
