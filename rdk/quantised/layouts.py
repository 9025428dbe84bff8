"""Recognising how a checkpoint stores a linear layer. Nothing is guessed from sizes alone."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.quantised.rows import Kind, Quantised, Weight

_KNOWN = "fp8, NVFP4, and compressed-tensors' int8 and int4"
_METHODS = ("compressed", "modelopt", "fp8", "fbgemm_fp8", "w8a8")  # by how their names begin
_WEIGHTS = {"weight", "weight_packed", "weight_shape", "weight_zero_point"}
_SCALES = {"weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"}
_IGNORED = ("input_", "bias")  # as are the empty tensors that engines hold in reserve
_OTHERS = {"qweight": "GPTQ or AWQ", "weight_g_idx": "groups in activation order"}


def stored_weight(
    tensors: Mapping[str, Tensor],
    dim: int,
    dtype: torch.dtype,
    config: Mapping[str, Any] | None = None,
) -> Weight:
    """From one layer's tensors, by the last part of their names, and the model's
    `quantization_config`. The codes are not copied, and an unquantised weight comes back as it is.
    """
    named = {k: x.data for k, x in tensors.items() if x.numel() and not k.startswith(_IGNORED)}
    method = str((config or {}).get("quant_method") or "")
    codes = named.get("weight_packed", named.get("weight"))
    if codes is not None and codes.is_floating_point() and codes.element_size() > 1:
        return codes

    def unknown(what: str) -> RdkError:
        name = f"{method} ({what})" if method else what
        return RdkError(f"RDK cannot read weights that are quantised as {name}. It reads {_KNOWN}")

    if odd := sorted(named.keys() - _WEIGHTS - _SCALES):
        raise unknown(next((_OTHERS[k] for k in odd if k in _OTHERS), f"with {', '.join(odd)}"))
    scales = named.get("weight_scale", named.get("weight_scale_inv"))  # both are multiplied by
    if codes is None or scales is None:
        raise unknown("no weight" if codes is None else f"{codes.dtype} with no scale")
    if not scales.is_floating_point() or scales.dtype == torch.float8_e8m0fnu:
        raise unknown("MXFP4 or MXFP8")
    if not (kind := _kind(codes, dim)) or (method and not method.startswith(_METHODS)):
        raise unknown(f"{codes.dtype} {list(codes.shape)} for a width of {dim}")
    if (kind == "fp4") != bool(named.keys() & {"weight_scale_2", "weight_global_scale"}):
        raise unknown(f"{kind} with the scales {', '.join(sorted(named.keys() & _SCALES))}")

    # ModelOpt stores NVFP4's one factor, and compressed-tensors its inverse.
    factor = float(named.get("weight_scale_2", 1)) / float(named.get("weight_global_scale", 1))
    scales, zeros = (
        scales.view(-1, 1) if scales.ndim < 2 else scales,
        named.get("weight_zero_point"),
    )
    height, group = _block(scales.shape, len(codes), dim, config or {})
    if zeros is not None and zeros.dtype == torch.int32 and kind.startswith("uint"):
        from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

        zeros = unpack_from_int32(zeros, int(kind[-1]), scales.shape, packed_dim=0)
    if zeros is not None:
        zeros = zeros.to(torch.int8).reshape(scales.shape).contiguous()
        zeros = _for_each_row(zeros, height, len(codes)) if zeros.any() else None
    scales = _for_each_row(scales.contiguous(), height, len(codes))
    codes = codes.contiguous().view(torch.uint8)
    return Quantised(kind, codes, scales, zeros, factor, group, dim, dtype)


def _kind(codes: Tensor, dim: int) -> Kind | None:
    kinds: dict[tuple[object, ...], Kind] = {
        (torch.float8_e4m3fn, dim): "fp8",
        (torch.int8, dim): "int8",
        (torch.int32, math.ceil(dim / 4)): "uint8",
        (torch.int32, math.ceil(dim / 8)): "uint4",
        (torch.uint8, dim / 2): "fp4",
    }
    return kinds.get((codes.dtype, *codes.shape[1:]))


def _block(scales: torch.Size, rows: int, dim: int, config: Mapping[str, Any]) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    even = [(1, dim // scales[1])] if dim % scales[1] == 0 else []
    for height, width in (*_stated(config), (rows, dim), *even):
        if scales == (math.ceil(rows / height), math.ceil(dim / width)):
            return height, min(width, dim)
    raise RdkError(
        f"scales of shape {list(scales)} fit no block size that the quantization_config gives for "
        f"a weight of shape {[rows, dim]}"
    )


def _stated(config: Mapping[str, Any]) -> Iterator[tuple[int, int]]:
    schemes = [group.get("weights") or {} for group in (config.get("config_groups") or {}).values()]
    for block in (config.get("weight_block_size"), *(s.get("block_structure") for s in schemes)):
        if block:
            height, width = map(int, block.split("x") if isinstance(block, str) else block)
            yield height, width
    yield from ((1, size) for s in schemes if (size := s.get("group_size") or 0) > 0)


def _for_each_row(values: Tensor, height: int, rows: int) -> Tensor:
    """So that any rows can be picked. For blocks of 128, that adds a thirtieth to the weight."""
    return values if height == 1 else values[torch.arange(rows, device=values.device) // height]
