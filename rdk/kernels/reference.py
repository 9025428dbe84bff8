"""The draft step in plain torch: the path for every device without Triton, and the oracle."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.kernels.operands import EXCLUDED, PICKS, Operands, unpack
from rdk.linear import linear


class ReferenceStep:
    def __init__(self, operands: Operands) -> None:
        self.operands = operands
        # Without VNNI, torch's int8 matmul is a plain loop. float32 holds the same sums exactly.
        vnni = torch.cpu.get_capabilities().get("avx512_vnni", False)
        self._integer = operands.weight.is_cpu and vnni
        self._levels, self._first = self._unpacked()

    def operands_changed(self) -> None:
        for held, new in zip((self._levels, self._first), self._unpacked(), strict=True):
            held.copy_(new)

    def _unpacked(self) -> tuple[Tensor, Tensor]:
        op = self.operands
        levels = unpack(op.sketch.codes).to(torch.int8 if self._integer else torch.float32)
        return levels, torch.cat([op.sketch.projection, op.weight[op.hot]]).float()

    def score(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """[M, d] to exact float32 logits and their ids, [M, width]: hot first, then candidates.

        A slice with too few tokens to pick from leaves logits of -inf.
        """
        rows = 64 if hidden.is_cpu else 256  # bounds the [rows, V] scores and the gathered rows
        logits, ids = zip(*map(self._score, hidden.split(rows)), strict=True)
        return torch.cat(logits), torch.cat(ids)

    def finish(self, logits: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The top k of the softmax over what `score` gave."""
        columns = logits.topk(k).indices
        return logits.softmax(-1).gather(1, columns), ids.gather(1, columns)

    def _score(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        op, sketch, rows = self.operands, self.operands.sketch, len(hidden)
        hidden = hidden.float()
        z, hot_logits = linear(hidden, self._first).split([len(sketch.offset), len(op.hot)], 1)
        z = (z * sketch.gain - sketch.offset + 0.5).floor().nan_to_num().clamp(-127, 127)

        matmul = torch._int_mm if self._integer else torch.mm
        query = z.T.to(self._levels.dtype).contiguous()  # the matmul is fastest this way round
        scale, bias = sketch.scale.float()[:, None], sketch.bias.float()[:, None]
        estimates = torch.addcmul(bias, matmul(self._levels, query), scale)
        estimates = estimates.view(op.slices, op.groups // op.slices, op.lanes, rows)

        best, group = estimates.amax(2).permute(2, 0, 1).topk(PICKS)
        lane = estimates.permute(3, 0, 1, 2).take_along_dim(group[..., None], 2).argmax(3)
        slice_ = torch.arange(op.slices, device=hidden.device)[:, None]
        live = (best > EXCLUDED / 2).flatten(1)
        ids = (lane * op.groups + group * op.slices + slice_).flatten(1) * live
        cold_logits = (hidden[:, None] @ F.embedding(ids, op.weight).float().mT)[:, 0]

        logits = [finite(hot_logits), finite(cold_logits).where(live, -torch.inf)]
        return torch.cat(logits, 1), torch.cat([op.hot.expand(rows, -1), ids], 1)


def finite(logits: Tensor) -> Tensor:
    """NaN counts as least likely. Any input then gives a distribution over real tokens."""
    return logits.nan_to_num(EXCLUDED).clamp(EXCLUDED, -EXCLUDED)
