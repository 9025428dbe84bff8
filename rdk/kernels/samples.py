"""A server's sample of its drafter's states. The device fills it, and the host empties it."""

from typing import NamedTuple

import torch
from torch import Tensor

from rdk.kernels.context import MATCHES

NOTED = 16  # rows of a draft step. They take turns, so the cost does not grow with the batch
# The places in `Samples.tally`: the rows in use; the draft steps at depth 0, and those deeper; the
# accepted drafts, and those of them that the drafter has no row for.
FILLED, FIRST_STEPS, LATER_STEPS, ACCEPTED, FOREIGN = range(5)
# A key is the request's number, above its length at the draft, above the state's depth.
REQUEST_SHIFT, LENGTH_SHIFT, REQUESTS = 40, 8, 1 << 23


class Samples(NamedTuple):
    """A state gets the target's token only from the cycle that verifies its own draft, and only if
    that cycle accepted its branch. No row of a batch, and no number of steps, comes into it."""

    states: Tensor  # [N, d]
    keys: Tensor  # int64 [N]
    branches: Tensor  # int64 [N]: a hash of the drafts before the state, or 0 to stand for any
    ids: Tensor  # int32 [N]: the target's token, or -1
    matches: Tensor  # [N, MATCHES], and
    evidence: Tensor  # [N, MATCHES, 3]: the context's `Matches` there
    tally: Tensor  # int64 [5]

    @staticmethod
    def empty(size: int, like: Tensor) -> "Samples":
        """For states like these. `size` is a power of two."""

        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=like.device)

        rows = size + 1  # torch cannot mask a store, so it has one more to throw things into
        with torch.inference_mode(False):  # they are written under both modes
            return Samples(
                zeros(like.dtype, rows, like.shape[-1]),
                zeros(torch.long, rows),
                zeros(torch.long, rows),
                zeros(torch.int32, rows),
                zeros(torch.long, rows, MATCHES),
                zeros(torch.float32, rows, MATCHES, 3),
                zeros(torch.long, 5),
            )

    @property
    def size(self) -> int:
        return len(self.keys) - 1
