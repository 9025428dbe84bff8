"""The two GPU operators that a Llama on SGLang's Triton back end takes from sgl_kernel,
and the one that DFLASH takes from FlashInfer."""

import sys

import torch
import triton
import triton.language as tl
from hollow import Finder, hollow_out_kernel_submodules, refuser


@triton.jit
def _norm(x, residual, weight, out, strides, eps, N: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < N
    values = tl.load(x + row * strides[0] + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * strides[1] + columns, inside, 0.0).to(tl.float32)
        tl.store(residual + row * strides[1] + columns, values, inside)
    values *= tl.rsqrt(tl.sum(values * values) / N + eps) * tl.load(weight + columns, inside, 0.0)
    tl.store(out + row * strides[2] + columns, values, inside)


def _launch(x, residual, weight, out, eps):
    rows, width = x.shape
    strides = tuple(0 if tensor is None else tensor.stride(0) for tensor in (x, residual, out))
    block = triton.next_power_of_2(width)
    _norm[(rows,)](x, residual, weight, out, strides, eps, width, block, num_warps=8)
    return out


def rmsnorm(input, weight, eps=1e-6, out=None, enable_pdl=None):
    return _launch(input, None, weight, torch.empty_like(input) if out is None else out, eps)


def fused_add_rmsnorm(input, residual, weight, eps=1e-6, enable_pdl=None):
    _launch(input, residual, weight, input, eps)


def _top_p_renorm_probs(probs, top_p):
    ranked, order = probs.sort(descending=True)
    beyond = ranked.cumsum(1) - ranked >= torch.as_tensor(top_p).view(-1, 1)
    kept = probs.masked_fill(beyond.scatter(1, order, beyond), 0)
    return kept / kept.sum(1, keepdim=True)


def _sampling(name):
    if name != "top_p_renorm_probs":
        raise AttributeError(name)
    return _top_p_renorm_probs


# DFLASH rehearses top-p as it starts. This comes last, so a real FlashInfer prevails.
sys.meta_path.append(Finder("flashinfer.sampling".__eq__, lambda module: _sampling))
__getattr__ = refuser(__name__)
hollow_out_kernel_submodules()
