"""A weight in each quantised format that RDK reads, as compressed-tensors writes it."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from compressed_tensors.compressors.base import compress_module, decompress_module
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import Tensor

from rdk.quantised import Quantised, stored_weight

_FP8, _INT8 = dict(type="float", num_bits=8), dict(type="int", num_bits=8)
_INT4 = dict(type="int", num_bits=4, strategy="group", group_size=32)
_FP4 = dict(type="float", num_bits=4, strategy="tensor_group", group_size=16)
FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "fp8 by tensor": ("float-quantized", _FP8 | dict(strategy="tensor")),
    "fp8 by row": ("float-quantized", _FP8 | dict(strategy="channel")),
    "fp8 by block": ("float-quantized", _FP8 | dict(strategy="block", block_structure=[128, 128])),
    "nvfp4": ("nvfp4-pack-quantized", _FP4 | dict(scale_dtype=torch.float8_e4m3fn)),
    "int8": ("int-quantized", _INT8 | dict(strategy="channel")),
    "int8 packed": ("pack-quantized", _INT8 | dict(strategy="channel")),
    "int4": ("pack-quantized", _INT4),
    "int4 with zeros": ("pack-quantized", _INT4 | dict(symmetric=False)),
}


class Packed(NamedTuple):
    tensors: dict[str, Tensor]
    config: dict[str, Any]  # the model's `quantization_config`, if this layer is its `lm_head`
    unpacked: Tensor  # by the library

    def read(self, dtype: torch.dtype) -> Quantised:
        weight = stored_weight(self.tensors, self.unpacked.shape[1], dtype, self.config)
        assert isinstance(weight, Quantised)
        return weight


@torch.no_grad()
def packed(weight: Tensor, name: str) -> Packed:
    layout, args = FORMATS[name][0], QuantizationArgs(**FORMATS[name][1])
    (rows, dim), weight = weight.shape, weight.float()
    whole = (rows if args.strategy == "tensor" else 1, args.group_size or dim)
    height, width = args.block_structure or whole
    blocks = F.pad(weight, (0, -dim % width, 0, -rows % height))
    blocks = blocks.view(math.ceil(rows / height), height, -1, width)
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    low, high = (low[0], high[0]) if args.strategy == "tensor" else (low, high)

    layer: Any = torch.nn.Linear(1, 1, bias=False)
    overall = generate_gparam(low.min(), high.max()) if name == "nvfp4" else None
    scale, zero = calculate_qparams(low, high, args, overall)
    named = dict(
        weight=weight, weight_scale=scale, weight_zero_point=zero, weight_global_scale=overall
    )
    for key, tensor in named.items():
        if tensor is not None:
            setattr(layer, key, torch.nn.Parameter(tensor.to(weight.device), requires_grad=False))
    layer.quantization_scheme = QuantizationScheme(targets=["lm_head"], weights=args)
    compress_module(layer, layout)
    tensors = {key: tensor.contiguous() for key, tensor in layer.state_dict().items()}
    if args.block_structure:  # `decompress_module` would guess the blocks' size from the shapes
        layer.weight.data = dequantize(tensors["weight"], scale, args=args)
    else:
        decompress_module(layer)
    groups = {"head": layer.quantization_scheme.model_dump(mode="json")}
    config = dict(quant_method="compressed-tensors", format=layout, config_groups=groups)
    return Packed(tensors, config | dict(quantization_status="compressed"), layer.weight.float())
