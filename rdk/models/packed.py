"""The quantised layers among a checkpoint's tensors, and a head that stays quantised."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rdk.errors import RdkError
from rdk.kernels.choice import times
from rdk.output_layer import CHUNK
from rdk.quantised import Quantised, Weight, stored_weight

# For rounding activations or the KV cache, which only an engine does.
_UNUSED = ("input_", "output_scale", "q_scale", "k_scale", "v_scale")


def weights_of(
    tensors: Mapping[str, Tensor], config: Mapping[str, Any], dtype: torch.dtype
) -> dict[str, Weight]:
    """Each quantised layer's tensors become one `weight`, for states of `dtype`."""
    _refuse_rotations(config)
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        layer, dot, part = key.rpartition(".")
        layers[layer + dot][part] = tensor
    weights: dict[str, Weight] = {}
    for layer, parts in layers.items():
        if not any(_holds_codes(*part) for part in parts.items()):
            weights |= {layer + part: tensor for part, tensor in parts.items()}
            continue
        used = {part: x for part, x in parts.items() if not part.startswith(_UNUSED)}
        weights[f"{layer}weight"] = stored_weight(used, _width(parts), dtype, config)
        weights |= {f"{layer}bias": parts["bias"]} if "bias" in parts else {}
    return weights


def unpacked(weight: Weight, device: torch.device, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Quantised):
        return torch.cat([rows.dense() for rows in weight.to(device).split(CHUNK)]).to(dtype)
    return weight.to(device, dtype)


def bytes_per_weight(weights: Mapping[str, Weight]) -> float:
    """In the layers, as an engine holds them: at 16 bits at most."""
    own = [x for key, x in weights.items() if len(x.shape) > 1 and "layers." in key]
    sizes = [len(x) * x.row_bytes if isinstance(x, Quantised) else 2 * x.numel() for x in own]
    return sum(sizes) / sum(x.shape.numel() for x in own) if own else 2


class PackedHead(nn.Module):
    """Takes the place of a model's `nn.Linear`."""

    def __init__(self, weight: Quantised, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        # Views, so that whatever counts or hashes a model's parameters finds these too.
        views = (part.view(torch.uint8) for part in weight.parts)
        self.parts = nn.ParameterList(nn.Parameter(view, requires_grad=False) for view in views)

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.reshape(-1, self.weight.dim).to(self.weight.device)
        logits = times(rows, self.weight).view(*hidden.shape[:-1], len(self.weight))
        return logits if self.bias is None else logits + self.bias.to(logits.device)


def _holds_codes(part: str, tensor: Tensor) -> bool:
    is_plain = tensor.is_floating_point() and tensor.element_size() > 1
    is_weight = "weight" in part or tensor.element_size() == 1  # and not a table of ids
    return tensor.ndim > 1 and is_weight and not is_plain and tensor.dtype != torch.bool


def _width(parts: Mapping[str, Tensor]) -> int:
    """Integers are packed with their shape beside them, and 4-bit floats two to a byte."""
    if "weight_shape" in parts:
        return int(parts["weight_shape"][-1])
    codes = parts.get("weight_packed", parts.get("weight"))
    return 0 if codes is None else codes.shape[-1] * (2 if codes.dtype == torch.uint8 else 1)


def _refuse_rotations(config: Mapping[str, Any]) -> None:
    """compressed-tensors can rotate activations at run time, and its weights then expect that."""
    groups = (config.get("transform_config") or {}).get("config_groups") or {}
    for place in (use["location"] for group in groups.values() for use in group.get("apply", ())):
        if not place.startswith("weight"):
            raise RdkError(f"RDK cannot run weights whose transform_config rotates the {place}")
