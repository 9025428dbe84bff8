"""Our entry in `--additional-config`, and the servers that cannot take it."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rdk.drafters.kinds import DFLASH, MTP, SMALL
from rdk.errors import RdkError
from rdk.serving.engine import Options

KEY = "rdk"
# Each key of our entry, with the field of `Options` that it gives.
FIELDS = {"head": "bundle"} | {x: x for x in ("method", "token_map", "probs", "record", "refit")}
# vLLM's name for each kind of drafter.
METHODS = {"EAGLE3": "eagle3", "EAGLE": "eagle", SMALL: "draft_model", MTP: "mtp", DFLASH: "dflash"}

_SPECULATORS = [f"{x}Speculator" for x in ("Eagle", "MTP", "StandaloneAR", "DFlash", "DFlash2")]
_WHY_NOT = {
    "DSparkSpeculator": "it adds a Markov bias to every token's logit at each step, so its drafts "
    "need not be among the head's best tokens, and it would still read a vocabulary-wide matrix",
    "MultiModuleMTPSpeculator": "each of its steps has an MTP layer of its own. With "
    "num_speculative_tokens 1, only the first is used",
}


def options_in(additional_config: object) -> Options | None:
    """None if there is no entry of ours. An empty one only lets published drafts load."""
    if not isinstance(additional_config, Mapping) or KEY not in additional_config:
        return None
    if not isinstance(entry := additional_config[KEY], Mapping):
        raise RdkError(f'"{KEY}" takes an object, such as {{"head": "auto"}}, not {entry!r}')
    given: dict[str, Any] = {}
    for key, value in entry.items():
        if key not in FIELDS:
            raise RdkError(f'"{KEY}" has no key {key!r}: choose from {", ".join(FIELDS)}')
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        wanted, words = (bool, "true or false") if key == "refit" else (str, "a name or a path")
        if not isinstance(value, wanted) or value == "":
            raise RdkError(f'"{key}" in "{KEY}" is {words}, not {value!r}')
        given[FIELDS[key]] = value
    return Options(**given)


def entry_for(options: Options) -> dict[str, Any]:
    values = asdict(options)
    return {key: values[field] for key, field in FIELDS.items() if values[field]}


def kind_of(method: str | None) -> str | None:
    return next((kind for kind, name in METHODS.items() if name == method), method)


def check_server(options: Options, config: Any) -> None:
    """`config` is a `VllmConfig`."""
    spec, parallel, target = config.speculative_config, config.parallel_config, config.model_config
    if spec is None:
        raise RdkError("RDK needs a drafter: give --speculative-config")
    speculator = str(spec.speculator_config.speculator_class).rpartition(".")[2]
    if speculator not in _SPECULATORS:
        why = _WHY_NOT.get(speculator, f"it runs with the methods {', '.join(METHODS.values())}")
        raise RdkError(f"RDK does not run in vLLM's {speculator}: {why}")
    refused = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "data parallelism for a mixture of experts, whose replicas step together": (
            parallel.data_parallel_size > 1 and target.is_moe
        ),
        "--monokernel, which would bypass its head": config.kernel_config.monokernel,
        "prefill_context_kv_only, which makes no drafts": getattr(
            spec, "prefill_context_kv_only", False
        ),
        "draft_lm_head_quantization: its head takes the place of that copy": (
            spec.draft_lm_head_quantization
        ),
    }
    for what, applies in refused.items():
        if applies:
            raise RdkError(f"RDK does not run with {what}")
