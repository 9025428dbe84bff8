"""A head that lacks tokens, as EAGLE-3's does, with rows for them made from the target's head."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from rdk.kernels.choice import times
from rdk.kernels.operands import Restored
from rdk.linear import linear
from rdk.output_layer import CHUNK, OutputLayer


@dataclass(frozen=True, kw_only=True)
class RestoredLayer(OutputLayer):
    """The drafter's rows, and then one for each foreign token t: [W[t], 1] @ bridge, where W is
    the target's head. Those rows are never stored."""

    token_ids: Tensor
    target: OutputLayer
    bridge: Tensor  # bfloat16 [d' + 1, d]
    offset: float  # added to their logits

    @staticmethod
    def joining(
        own: OutputLayer, target: OutputLayer, bridge: Tensor, offset: float
    ) -> "RestoredLayer":
        if (own.shard is None) != (target.shard is None):
            own, target = own.whole(), target.whole()
        fields: dict[str, Any] = vars(own) | dict(target=target, bridge=bridge, offset=offset)
        return RestoredLayer(**fields)

    def __len__(self) -> int:
        return len(self.weight) + len(self._borrowed)

    @cached_property
    def _borrowed(self) -> Tensor:
        """The rows of the target's head on this rank whose tokens are foreign."""
        return self.foreign[self.target.held].nonzero()[:, 0]

    @cached_property
    def _on_device(self) -> tuple[Tensor, Tensor]:
        """A copy from the host at each call would wait for the device."""
        return self.bridge.to(self.device), self._borrowed.to(self.device)

    @property
    def held(self) -> Tensor:
        foreign = self.foreign
        places = foreign.cumsum(0) - 1 + int((~foreign).sum())
        return torch.cat([super().held, places[self.target.held[self._borrowed]]])

    @property
    def tokens(self) -> Tensor:
        return torch.cat([self.token_ids[super().held], self.target.held[self._borrowed]])

    @property
    def restored(self) -> Restored:
        """As the kernels take it."""
        weight, offset = self.target.weight.contiguous(), torch.tensor(float(self.offset))
        return Restored(weight, int(self.target.held[0]), self.bridge, offset.to(self.device))

    def map(self, move: Callable[[Tensor], Tensor]) -> "RestoredLayer":
        return replace(cast(RestoredLayer, super().map(move)), bridge=move(self.bridge))

    def chunks(self) -> Iterator[Tensor]:
        yield from super().chunks()
        bridge = self.bridge.to(self.device, torch.float32)
        for rows in self._borrowed.split(CHUNK):
            yield torch.addmm(bridge[-1], self.target.rows(rows).float(), bridge[:-1])

    def logits(self, hidden: Tensor) -> Tensor:
        bridge, borrowed = self._on_device
        lifted = linear(hidden.float(), bridge.float())
        theirs = times(lifted[:, :-1].to(self.target.dtype), self.target.weight).float()
        theirs = theirs[:, borrowed] + lifted[:, -1:] + self.offset
        return torch.cat([super().logits(hidden), self.transform(theirs)], 1)
