"""The compiled CPU operators that the wheel on PyPI lacks, in torch."""

import dataclasses
import sys

import torch
import torch.nn.functional as F
from hollow import Finder, anything

_OPERATORS = torch.library.Library("_C", "FRAGMENT")


def register():
    # Every `torch.cpu._is_*_supported` asks this. With AMX or AVX-512, vLLM would call more of its
    # compiled operators, and lay its caches out for them.
    torch.cpu.get_capabilities = dict

    from vllm import _cpu_ops, _custom_ops
    from vllm.model_executor.kernels import linear
    from vllm.platforms import PlatformEnum

    _OPERATORS.define("init_cpu_memory_env(int[] nodes) -> ()")
    _OPERATORS.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = cache, attend
    _custom_ops.rms_norm, _custom_ops.rotary_embedding = rms_norm, rotate
    linear._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [linear.EmulationNvFp4LinearKernel]
    _complete_interpreter()
    _hasten_interpreter()
    _hollow_out_torchvision()


def cache(keys, values, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, block size, width]. A negative slot is padding."""
    real, size = slots >= 0, key_cache.shape[2]
    for new, held in (keys, key_cache), (values, value_cache):
        held[slots[real] // size, :, slots[real] % size] = new[: len(slots)][real]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **given):
    assert not given["softcap"] and given["alibi_slopes"] is None and given["s_aux"] is None
    starts, causal = query_start_loc.tolist(), given["dynamic_causal"]
    for row, length in enumerate(seq_lens.tolist()):
        own = slice(starts[row], starts[row + 1])
        if not (length and len(query[own])):
            continue
        places = torch.arange(length)
        blocks = given["block_table"][row, places // key_cache.shape[2]]
        keys, values = (x[blocks, :, places % x.shape[2]] for x in (key_cache, value_cache))
        back = torch.arange(length - len(query[own]), length)[:, None] - places
        seen = (back >= 0) | (not (given["causal"] if causal is None else causal[row]))
        if given["sliding_window"] > 0:
            seen &= back.abs() < given["sliding_window"]
        by_head = (x.transpose(0, 1) for x in (query[own], keys, values))
        mixed = F.scaled_dot_product_attention(
            *by_head, seen, scale=given["scale"], enable_gqa=True
        )
        output[own] = mixed.transpose(0, 1)


def rms_norm(out, states, weight, epsilon):
    """DFlash norms all of its layers' keys at once, with a weight for each layer."""
    shape = (-1, *[1] * (states.ndim - 2), states.shape[-1]) if weight.ndim == 2 else (-1,)
    normed = F.rms_norm(states.float(), states.shape[-1:], eps=epsilon)
    out.copy_(normed.to(out.dtype) * weight.view(shape))


def rotate(positions, query, key, width, table, is_neox):
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

    new = RotaryEmbedding.forward_static(
        positions, query, key, width, table.shape[1], table, is_neox
    )
    query.copy_(new[0])
    if key is not None:
        key.copy_(new[1])


def _complete_interpreter():
    """vLLM's own Triton kernels run in it. It lacks log1p, and makes some masks of integers."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def with_true_mask(access, place):
        def mended(*args):
            mask = TensorHandle(args[place].data != 0, tl.int1)
            return access(*args[:place], mask, *args[place + 1 :])

        return mended

    libdevice.log1p = lambda x: tl.log(x + 1)
    InterpreterBuilder.create_masked_load = with_true_mask(InterpreterBuilder.create_masked_load, 2)
    InterpreterBuilder.create_masked_store = with_true_mask(
        InterpreterBuilder.create_masked_store, 3
    )


def _hasten_interpreter():
    """It would patch all of Triton's language anew for each call, and check every sum."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, patch, done = interpreter.interpreter_builder, interpreter._patch_lang, set()

    def patch_once(function):
        names = function.__globals__.values()
        if (modules := tuple(x for x in names if x is tl or x is tl.core)) not in done:
            done.add(modules)
            patch(function)
        return interpreter._LangPatchScope()  # with nothing to restore

    interpreter._patch_lang = patch_once
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _hollow_out_torchvision():
    """Qwen3.5's text model imports it, and it has no build for a CPU-only torch."""
    from transformers.utils import is_torchvision_available

    if not is_torchvision_available():  # transformers keeps this answer
        sys.meta_path.append(Finder(lambda x: x.split(".")[0] == "torchvision", lambda _: anything))
