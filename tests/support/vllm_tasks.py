"""What the forks of `tests.support.vllm` do. Importing this imports what they have in common."""

import gc
import os
import time
import warnings
from collections import Counter
from importlib import import_module

import torch
from torch.cpu import get_capabilities  # the real one, which a stand-in will replace
from torch.utils._python_dispatch import TorchDispatchMode
from vllm import LLM, EngineArgs, SamplingParams
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from rdk.errors import RdkError
from rdk.serving.hooks import after, around
from rdk.serving.runtime import Runtime
from rdk.serving.tap import Tap
from rdk.vllm import plugin
from rdk.vllm.watching import on_each_start

if current_platform.is_cpu():
    import_module("vllm.v1.worker.cpu_worker")  # first, as it patches torch
load_general_plugins()
for name in ("llama_eagle", "llama_eagle3", "qwen3_dflash2", "transformers"):
    import_module(f"vllm.model_executor.models.{name}")
for name in ("v1.engine.core", "v1.worker.gpu.model_runner", "entrypoints.common.cli_args"):
    import_module(f"vllm.{name}")
import_module("rdk.vllm.adapter")
gc.freeze()  # vLLM collects garbage many times as it starts


def answer(prompts, new_tokens, sampling=None, **arguments):
    result = _answers(llm := _started(arguments), prompts, new_tokens, sampling)
    if arguments.get("additional_config", {}).get("rdk"):
        llm.collective_rpc("rdk_flush")
        result["status"] = llm.collective_rpc("rdk_status")
    return result


def in_graphs(prompts, new_tokens, **arguments):
    """With how often the head's Python ran, and the files in which the host waited for the GPU."""
    llm, calls = LLM(**arguments), []
    speculator = _worker(llm).model_runner.speculator
    after(speculator, "sample_draft", lambda *_, **__: calls.append("step"))
    after(speculator, "propose", lambda *_, **__: calls.append("draft"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        result = _answers(llm, prompts, new_tokens)
        torch.ones(1, device="cuda").item()
    waits = {warning.filename for warning in caught if "synchroniz" in str(warning.message)}
    status = llm.collective_rpc("rdk_status")
    return result | {"calls": Counter(calls), "waits": waits, "status": status}


def learn(prompts, new_tokens, traffic, **arguments):
    """The answers at first, and once a refit on the `traffic` has been swapped in."""
    llm, deadline = _started(arguments), time.time() + 600
    before = _answers(llm, prompts, new_tokens) | {"seeded": _seeded(llm, prompts[0])}
    under_load = _answers(llm, *traffic)
    while not sum(llm.collective_rpc("rdk_status")[0]["refits"].values()):
        assert time.time() < deadline
        time.sleep(0.5)
        _answers(llm, traffic[0][:1], [6])
    result = _answers(llm, prompts, new_tokens) | {"before": before, "under load": under_load}
    return result | {"seeded": _seeded(llm, prompts[0]), "status": llm.collective_rpc("rdk_status")}


def seeded(prompts, new_tokens, **arguments):
    return {"seeded": _seeded(_started(arguments), prompts[0])}


def reloading(prompts, new_tokens, weights, **arguments):
    """The answers once the target has these other weights."""
    llm = LLM(**arguments)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": weights})
    return _answers(llm, prompts, new_tokens)


def widths(prompts, new_tokens, **arguments):
    """With the width of every matrix that drafting makes."""

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.ndim > 1 and not function.is_view:
                seen.add(result.shape[-1])
            return result

    def watched(original, *args, **kwargs):
        with Watch():
            return original(*args, **kwargs)

    llm, seen = LLM(**arguments), set()
    worker = _worker(llm)
    hooked = [x for x in (worker, worker.model_runner, worker.model_runner.speculator) if _hooks(x)]
    around(worker.model_runner.speculator, "propose", watched)
    return _answers(llm, prompts, new_tokens) | {"widths": seen, "hooked": len(hooked)}


def turmoil(prompts, new_tokens, **arguments):
    """Requests join one by one, and the first is aborted. With all that the tap was told."""
    engine, starts, tokens = (llm := LLM(**arguments)).llm_engine, Counter(), {}

    def noted(_, runtime, hidden, context):
        """Each request's text, and the state that drafts on from it at this depth."""
        each = context.rows_each(len(hidden))
        for row, state in enumerate(hidden.cpu().clone()):
            slot = int(context.slots[row // each])
            text = context.tokens[slot, : context.lengths[slot]].tolist()
            depth = row % each if context.is_block else int(context.depth)
            if runtime.history.requests[slot] > 0:
                drafts.append((names[slot], text, depth, state))

    drafts, names, lessons = [], {}, []
    after(Runtime, "note", noted)
    after(
        Tap, "collect", lambda taken, _: taken and taken.lessons and lessons.append(taken.lessons)
    )
    runner, chunks = _worker(llm).model_runner, []
    on_each_start(runner, lambda slot, request: starts.update([request.req_id]))
    on_each_start(runner, lambda slot, request: names.update({slot: int(request.req_id)}))
    after(runner, "sample", lambda result, *_: chunks.append((result[1] == 0).tolist()))
    waiting = list(enumerate(zip(prompts, new_tokens, strict=True)))
    while waiting or engine.has_unfinished_requests():
        if waiting:
            index, (ids, length) = waiting.pop(0)
            engine.add_request(str(index), {"prompt_token_ids": ids}, _sampling(length))
        for output in engine.step():
            tokens[int(output.request_id)] = list(output.outputs[0].token_ids)
        if len(chunks) == 6:
            engine.abort_request(["0"])
    llm.collective_rpc("rdk_flush")
    resumed = sum(starts.values()) - len(starts)
    return {
        "tokens": tokens,
        "drafts": drafts,
        "lessons": lessons,
        "resumed": resumed,
        "chunks": chunks,
    }


def sabotaged(prompts, new_tokens, how, **arguments):
    """A drafter that does what RDK cannot know of, as a later vLLM's might."""
    from vllm.model_executor.models.llama_eagle import EagleLlamaForCausalLM as Drafter
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    if how == "own matmul":
        Drafter.compute_logits = lambda model, hidden: hidden @ model.lm_head.weight.T
    elif how == "own scale":
        around(Drafter, "compute_logits", lambda original, *args: 2 * original(*args))
    elif how == "own sampler":
        DraftModelSpeculator.sample_draft = lambda s, x, *_: s.model.compute_logits(x).argmax(-1)
    else:
        plugin.version = lambda package: "0.99.0"
        if how == "missing hook":
            del DraftModelSpeculator.get_draft_top_tokens
    return answer(prompts, new_tokens, **arguments)


def on_amx(prompts, new_tokens, **arguments):
    """On a CPU that claims every feature for which vLLM has compiled operators of its own."""
    features = dict.fromkeys(["avx512_f", "avx512_bf16", "amx_tile", "amx_fp16", "bf16"], True)
    torch._C._cpu._get_cpu_capability = lambda: features
    get_capabilities.cache_clear()
    return answer(prompts, new_tokens, **arguments)


def refusals(cases):
    """What each case's arguments are refused with, before any model is loaded."""

    def refusal(arguments):
        try:
            EngineArgs(**arguments).create_engine_config()
        except RdkError as error:
            return str(error)

    return {name: refusal(arguments) for name, arguments in cases.items()}


def _started(arguments):
    """vLLM would have its CPU workers spawned, and each would import it anew."""
    forked = dict(VLLM_WORKER_MULTIPROC_METHOD="fork")
    after(EngineArgs, "create_engine_config", lambda *_, **__: os.environ.update(forked))
    return LLM(**arguments)


def _answers(llm, prompts, new_tokens, sampling=None):
    asked = [{"prompt_token_ids": ids} for ids in prompts]
    results = llm.generate(asked, [_sampling(n, sampling) for n in new_tokens], use_tqdm=False)
    outputs = [result.outputs[0] for result in results]
    return {
        "tokens": [list(output.token_ids) for output in outputs],
        "cycles": [sum(output.spec_decode_metrics.histogram) for output in outputs],
    }


def _seeded(llm, prompt):
    """An answer for each of six seeds, with its logprob."""
    hot = [_sampling(24, dict(temperature=1.7, seed=seed, logprobs=0)) for seed in range(6)]
    results = llm.generate([{"prompt_token_ids": prompt}] * len(hot), hot, use_tqdm=False)
    return [(list(r.outputs[0].token_ids), r.outputs[0].cumulative_logprob) for r in results]


def _sampling(length, more=None):
    return SamplingParams(**dict(temperature=0, max_tokens=length, detokenize=False) | (more or {}))


def _worker(llm):
    return llm.llm_engine.model_executor.driver_worker.worker


def _hooks(owner):
    return [x for x in vars(owner).values() if getattr(x, "__code__", None) is _WRAPPER]


_WRAPPER = EngineArgs.create_engine_config.__code__  # of every hook
