"""The names of SGLang's scheduler that RDK relies on, behind the `Engine` protocol.

`plugin` has those of the server's arguments, `workers` those of each way of drafting, and
`watching` those of what happens while it serves.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from sglang.srt.distributed import get_tp_group
from sglang.srt.runtime_context import get_model, get_observability, get_parallel, get_spec
from torch import Tensor

from rdk.errors import RdkError
from rdk.files import model_reference
from rdk.output_layer import OutputLayer
from rdk.serving.engine import Options
from rdk.serving.hooks import around
from rdk.serving.install import installed
from rdk.serving.runtime import Runtime
from rdk.sglang import layers, seeds, watching
from rdk.sglang.flags import with_token_map
from rdk.sglang.workers.drafting import Drafting
from rdk.sglang.workers.families import family_for
from rdk.store.manifest import Models, Serving


def init_model_worker(original: Callable[[], None], scheduler: Any, options: Options) -> None:
    """The step in which the scheduler loads its models and captures their graphs."""
    if getattr(get_model(), "is_startup_weight_load_overlap", False):
        raise RdkError("RDK's heads need the weights before graph capture, not loaded beside it")
    token_map, family = get_spec().speculative_token_map, family_for(get_spec())
    family.prepare(replace(options, token_map=token_map or None))
    layers.keep_quantised()
    drafting: Drafting | None = None
    with ExitStack() as starting:

        def size_caches(original: Callable[[], None]) -> None:
            nonlocal drafting
            drafting = family.hooked_into(scheduler.draft_worker)
            given = with_token_map(options, token_map, get_tp_group().broadcast_object)
            engine = SGLangEngine(scheduler, drafting, records=given.record is not None)
            with ExitStack() as fitting:

                def size_then_fit() -> None:
                    original()
                    fitting.enter_context(seeds.plain_torch())

                starting.enter_context(installed(given, engine, size_then_fit))

        around(scheduler, "init_memory_pools", size_caches)
        original()
        if drafting is None:
            raise RdkError("SGLang sized its caches by a path that RDK does not know")
        drafting.check_started()


class SGLangEngine:
    """See `serving.engine.Engine`."""

    def __init__(self, scheduler: Any, drafting: Drafting, records: bool) -> None:
        spec, model, ranks = get_spec(), get_model(), get_parallel().tp_size
        self._scheduler, self._drafting, self._records = scheduler, drafting, records
        paths = (model.model_path, spec.speculative_draft_model_path or model.model_path)
        self.models = Models(model_reference(paths[0]), model_reference(paths[1]), drafting.kind)
        self.device, self.samples_drafts = drafting.device, drafting.samples_drafts
        tree = f"{drafting.steps}/{drafting.topk}/{spec.speculative_num_draft_tokens}"
        multi_layer: bool = spec.enable_multi_layer_eagle
        self.serving = Serving(tree, None, model.trust_remote_code, multi_layer=multi_layer)
        self.draft_revision: str | None = spec.speculative_draft_model_revision
        self.ranks: list[int] = get_tp_group().ranks
        self.has_metrics: bool = get_parallel().tp_rank == 0 and get_observability().enable_metrics
        self.head_shape: tuple[int, int] = drafting.head_rows // ranks, drafting.dim
        self.target_rows: int = drafting.vocab_size // ranks

    @property
    def slots(self) -> int:
        return self._drafting.slots

    def output_layer(self) -> OutputLayer:
        return self._drafting.output_layer()

    def attach(self, runtime: Runtime) -> None:
        self._drafting.attach(runtime)
        if runtime.head is not None:  # else the drafts are stock's, and so are the answers
            seeds.keep()
        watching.status(self._scheduler, runtime)
        watching.weights(self._scheduler, runtime)
        watching.idling(self._scheduler, runtime)
        if self._records:
            watching.answers(self._scheduler, runtime, self._drafting.is_traffic)

    def probe(self, states: Tensor) -> bool:
        return self._drafting.probe(states)
