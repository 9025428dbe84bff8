"""The entry point. vLLM calls `register` once in each of its processes.

It sets two hooks, which do nothing unless `--additional-config` has our entry. With that, whatever
fails stops the start-up: vLLM never serves without the head that was asked for.
"""

import logging
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from rdk.serving.engine import Options
from rdk.serving.hooks import after, around, check_points
from rdk.vllm import drafts, metrics
from rdk.vllm.options import KEY, check_server, entry_for, options_in

TESTED = ("0.36.0", "0.35.0")

_ARGUMENTS = "vllm.engine.arg_utils:EngineArgs"
_WORKER = "vllm.v1.worker.worker_base:WorkerBase"
_RUNNER, _LAYERS = "vllm.v1.worker.gpu", "vllm.model_executor.layers"
# All that this folder hooks, by class.
_HOOKED = {
    _ARGUMENTS: "create_engine_config",
    _WORKER: "__init__",
    "vllm.v1.worker.gpu_worker:Worker": "load_model determine_available_memory "
    "compile_or_warm_up_model sleep reload_weights update_weights "
    "finish_weight_update shutdown _maybe_activate_jit_monitor",
    f"{_RUNNER}.model_runner:GPUModelRunner": "add_requests execute_model sample sample_tokens "
    "_dummy_run",
    f"{_RUNNER}.spec_decode:rejection_sampler": "rejection_sample",
    f"{_RUNNER}.async_utils:AsyncOutput": "get_output",
    f"{_RUNNER}.spec_decode.speculator:DraftModelSpeculator": "on_requests_finished "
    "sample_draft compute_draft_logits get_draft_top_tokens",
    f"{_LAYERS}.logits_processor:LogitsProcessor": "_apply_head",
    f"{_LAYERS}.vocab_parallel_embedding:ParallelLMHead": "__init__",
}


def register() -> None:
    # A failure here would stop a server that never asked for RDK. Either hook reports the other.
    with suppress(ImportError, AttributeError):
        around(pkgutil.resolve_name(_ARGUMENTS), "create_engine_config", _create_engine_config)
    with suppress(ImportError, AttributeError):
        after(pkgutil.resolve_name(_WORKER), "__init__", _worker_made)


def _create_engine_config(
    original: Callable[..., Any], arguments: Any, usage_context: Any = None, *a: Any, **k: Any
) -> Any:
    if (options := options_in(arguments.additional_config)) is None:
        return original(arguments, usage_context, *a, **k)
    _begin()
    # As plain JSON, which vLLM hashes for its compiler's cache.
    arguments.additional_config = {**arguments.additional_config, KEY: entry_for(options)}
    config = original(arguments, usage_context, *a, **k)
    if options == Options():
        return config
    from rdk.serving.chosen_head import check_files

    check_server(options, config)
    target = config.model_config
    check_files(options, target.model, target.trust_remote_code)
    if getattr(usage_context, "name", None) == "OPENAI_API_SERVER":
        metrics.collect()
    return config


def _worker_made(_: None, worker: Any, *args: object, **kwargs: object) -> None:
    if (options := options_in(worker.vllm_config.additional_config)) is None:
        return
    _begin()
    drafts.settle_weights(worker)
    if options != Options():
        from rdk.vllm.adapter import attach

        check_server(options, worker.vllm_config)  # a caller may have made the config itself
        attach(worker, options)


def _begin() -> None:
    logging.getLogger("rdk").parent = logging.getLogger("vllm")  # for its handlers and its level
    points = (f"{owner}.{name}" for owner, names in _HOOKED.items() for name in names.split())
    check_points("vLLM", version("vllm"), TESTED, points)
    drafts.register_names()
