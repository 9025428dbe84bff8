"""The states that go through a server's draft head, and what the target made of them."""

import zlib
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.errors import RdkError
from rdk.kernels.choice import kernels_for
from rdk.kernels.context import MATCHES
from rdk.output_layer import OutputLayer
from rdk.serving.engine import Cycle
from rdk.serving.room import KEPT

WATCHED = 64  # requests at the front of a batch
_BURST = 16  # cycles in a row that give lessons
_RAREST = 64  # at least one burst in this many does
_UNWRITTEN = -768.0

# "hidden", the state; "ids", the target's token there, or -1 if it never got so far; the context's
# "matches" and their "evidence"; and whether the row is "held_out" from fitting.
Lessons = dict[str, Tensor]


class Tap:
    """CUDA graphs write into it, and the host reads the rows of real requests alone."""

    def __init__(self, output: OutputLayer, steps: int, topk: int, steps_ahead: int = 1) -> None:
        """Only a chain may have more than one step ahead."""
        self._ahead = min(steps_ahead, steps)
        self.steps, self._topk, device = steps, topk, output.device
        depths = torch.arange(steps, device=device)
        # A request's columns are its first state, and then `topk` for each later step.
        depth_of = depths.repeat_interleave(topk)[topk - 1 :]
        self._depths, self._beyond = depths, depths >= depth_of[:, None]
        self._starts = 1 + depths[:-1] * topk
        with torch.inference_mode(False):  # they are written under both modes
            shape = (WATCHED, len(depth_of))
            self.states = torch.zeros(*shape, output.dim, dtype=output.dtype, device=device)
            self._branches = torch.zeros(*shape, steps, dtype=torch.int32, device=device)
        self._match = kernels_for(device).match
        self._cycles = self.positions = 0
        self._before: tuple[list[str], Tensor] | None = None  # the last cycle's states ahead

    def on_states(self, depth: int, states: Tensor, branch: Tensor | None) -> None:
        if depth < self.steps:
            start = depth and 1 + (depth - 1) * self._topk
            states = states[:WATCHED, : self.states.shape[1] - start]
            cells = slice(len(states)), slice(start, start + states.shape[1])
            self.states[cells] = states
            if branch is not None:
                self._branches[cells][..., :depth] = branch[:WATCHED]

    def mark(self) -> None:
        mark_unwritten(self.states)

    def check_written(self, depths: int) -> None:
        """Whether a cycle since `mark` went through the head, in whatever graphs it ran."""
        if not is_written(self.states, depths):
            raise RdkError("the engine drafts without RDK's head, by a path that RDK does not know")

    def lessons(self, cycle: Cycle) -> Lessons | None:
        """One for each request and step. As `positions` grows, fewer cycles give any."""
        requests = cycle.requests[:WATCHED]
        self._cycles, self.positions = self._cycles + 1, self.positions + len(requests)
        stride = min(max(self.positions * self.steps // (2 * KEPT), 1), _RAREST)
        if self._cycles // _BURST % stride:
            self._before = None
            return None

        # This cycle's first states came at the end of the last one, perhaps in another row.
        count, ahead = len(requests), self._ahead
        firsts = self.states[:count, :ahead].clone()
        (earlier, old), self._before = self._before or ([], firsts[:0]), (requests, firsts)
        places = {request: count + row for row, request in enumerate(earlier)}
        rows = [places.get(request, row) for row, request in enumerate(requests)]
        held = [_is_held_out(request, self._cycles // 4) for request in requests]
        host = torch.tensor([rows, held], pin_memory=firsts.is_cuda)
        place, held_out = host.to(firsts.device, non_blocking=True)

        tokens = F.pad(cycle.tokens[:count], (0, self.steps - cycle.tokens.shape[1]), value=-1)
        counts = cycle.counts[:count, None]
        hidden, reached = self._on_branch(tokens)
        hidden[:, :ahead] = torch.cat([firsts, old])[place]
        reached[:, :ahead] = place[:, None] >= count
        reached &= self._depths < counts

        context = cycle.context
        assert context is not None
        slots = context.slots[:count].long()
        ends = context.lengths[slots, None] + (self._depths - counts).clamp(max=0)
        slots = slots[:, None].expand_as(ends).flatten()
        matches = self._match(replace(context, slots=slots, ends=ends.flatten()), len(slots))
        return {
            "hidden": hidden.flatten(0, 1),
            "ids": tokens.where(reached, -1).flatten().int(),
            "matches": matches.ids,
            "evidence": matches.evidence,
            "held_out": held_out[:, None].expand_as(ends).flatten().bool(),
        }

    def _on_branch(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each step's state on the branch of these [B, steps] tokens, and whether it had one."""
        states = self.states[: len(tokens)]
        if self._topk == 1:  # a chain has but one branch
            return states.clone(), torch.ones_like(tokens, dtype=torch.bool)
        same = ((self._branches[: len(tokens)] == tokens[:, None]) | self._beyond).all(2)
        found, row = same[:, 1:].view(len(tokens), self.steps - 1, self._topk).max(2)
        columns = F.pad(self._starts + row, (1, 0))
        return states.take_along_dim(columns[..., None], 1), F.pad(found, (1, 0), value=True)


def mark_unwritten(states: Tensor) -> None:
    states.fill_(_UNWRITTEN)


def is_written(states: Tensor, depths: int) -> bool:
    """Whether a draft of this depth has reached these [requests, n, d] since they were marked."""
    return not (states[0, : min(depths, 2)] == _UNWRITTEN).all(1).any()


def without_context(hidden: Tensor, ids: Tensor) -> Lessons:
    return {
        "hidden": hidden,
        "ids": ids,
        "matches": torch.full([len(ids), MATCHES], -1),
        "evidence": torch.zeros(len(ids), MATCHES, 3),
        "held_out": torch.arange(len(ids)) % 6 == 0,
    }


def _is_held_out(request: str, stretch: int) -> bool:
    """One in six stretches of a request: neighbouring states resemble each other."""
    return (zlib.crc32(request.encode()) + stretch) % 6 == 0
