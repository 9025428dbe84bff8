"""One form for every quantised weight. It is unpacked only a few rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, overload

import torch
from torch import Tensor

# What a code is. The 4-bit ones lie two to a byte, the first in its low half. An unsigned one
# stands for itself less half of its range.
Kind = Literal["fp8", "int8", "uint8", "uint4", "fp4"]


@dataclass(frozen=True)
class Quantised:
    """Entry [t, k] is (code - zeros[t, g]) * scales[t, g] * factor, for the group g = k // `group`,
    rounded to `dtype`. It has as much of a [rows, d] tensor's interface as heads use."""

    kind: Kind
    codes: Tensor  # uint8 [rows, bytes]
    scales: Tensor  # [rows, groups], of any float dtype
    zeros: Tensor | None  # int8 [rows, groups]
    factor: float
    group: int
    dim: int
    dtype: torch.dtype  # of the states that it takes

    def __len__(self) -> int:
        return len(self.codes)

    @overload
    def __getitem__(self, rows: slice) -> "Quantised": ...
    @overload
    def __getitem__(self, rows: Tensor) -> Tensor: ...
    def __getitem__(self, rows: slice | Tensor) -> "Quantised | Tensor":
        """A slice stays packed. Rows that are picked by their numbers are unpacked."""
        if isinstance(rows, slice):
            return self.map(lambda part: part[rows])
        return self.map(lambda part: part[rows.flatten()]).dense().view(*rows.shape, self.dim)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), self.dim])

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def parts(self) -> list[Tensor]:
        return [self.codes, self.scales, *([] if self.zeros is None else [self.zeros])]

    @property
    def row_bytes(self) -> int:
        return sum(part.shape[1] * part.element_size() for part in self.parts)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantised":
        """With `change` applied to each part, as [rows, n] bytes: few operators take fp8."""
        names = ("codes", "scales", "zeros")
        changed: dict[str, Any] = {
            name: change(part.view(torch.uint8)).view(part.dtype)
            for name, part in zip(names, self.parts, strict=False)
        }
        return replace(self, **changed)

    def to(self, device: torch.device | str) -> "Quantised":
        return self.map(lambda part: part.to(device))

    def contiguous(self) -> "Quantised":
        return self.map(Tensor.contiguous)

    def is_contiguous(self) -> bool:
        return all(part.is_contiguous() for part in self.parts)

    def split(self, rows: int) -> Iterator["Quantised"]:
        return (self[start : start + rows] for start in range(0, len(self), rows))

    def dense(self) -> Tensor:
        def spread(groups: Tensor) -> Tensor:
            return groups.float().repeat_interleave(self.group, 1)[:, : self.dim]

        values = self._values().float()
        values = values if self.zeros is None else values - spread(self.zeros)
        return (values * spread(self.scales.float() * self.factor)).to(self.dtype)

    def float(self) -> Tensor:
        return self.dense().float()

    def _values(self) -> Tensor:
        if self.kind in ("fp8", "int8"):
            return self.codes.view(torch.float8_e4m3fn if self.kind == "fp8" else torch.int8)
        # The library takes seconds to import.
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

        values: Tensor
        if self.kind == "fp4":
            values = unpack_fp4_from_uint8(self.codes, *self.shape, torch.float32)
        else:
            bits = 4 if self.kind == "uint4" else 8
            values = unpack_from_int32(self.codes.view(torch.int32), bits, self.shape)
        return values


Weight = Tensor | Quantised
