"""Accept length from a trace, at a small part of the cost of decoding.

A draft counts only while it follows the answer, and the trace has the drafter's states along the
answer at each depth. So a chain needs nothing more. A tree also holds wrong branches, which crowd
out the right one where it is unlikely: a bound on its probability stands in for them. That is
taken among a step's top k, or a head would gain just by giving the other tokens nothing.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rdk.decode.decoder import Decoder
from rdk.evaluate.trace import Trace
from rdk.heads.head import Head, guesses
from rdk.kernels.context import Context

_CROWDED = 0.6  # of 1 / a tree's tokens: the least probability of a path that is verified


def cycles(head: Head, prompt: Tensor, trace: Trace, decoder: Decoder) -> int:
    """That the answer would take after its first token, where drafts are a head's top tokens."""
    answer, shape = trace.answer, decoder.shape
    text = Context.of(torch.cat([prompt.to(answer), answer])[None])

    def chances(states: Tensor, at: Tensor) -> Tensor:
        """Of the answer's token at each of these places; 0 if it would not be drafted."""
        own = head.given(replace(text, slots=torch.zeros_like(at), ends=len(prompt) + at))
        probs, ids = guesses(own, states[at], shape.topk)
        right = ids == answer[at, None]
        return (right * probs).sum(1) / probs.sum(1) if shape.topk > 1 else right.sum(1).float()

    known = torch.full(trace.drafter.shape[:2], torch.nan, device=answer.device)
    accepted = torch.zeros_like(answer)  # by a cycle that starts there
    starts = torch.arange(1, len(answer), device=answer.device)
    paths = torch.ones_like(starts, dtype=torch.float32)
    for step in range(shape.steps):
        depth, at = min(step, len(known) - 1), starts + step
        new = at[known[depth, at].isnan()]
        for some in new.split(32 if new.is_cpu else 512) if len(new) else ():
            known[depth, some] = chances(trace.drafter[depth], some)
        paths = paths * known[depth, at]
        goes_on = (paths >= _CROWDED / shape.tokens) & (at + 1 < len(answer))
        starts, paths = starts[goes_on], paths[goes_on]
        accepted[starts] += 1

    count, place, reached = 0, 1, accepted.tolist()
    while place < len(reached):
        count, place = count + 1, place + reached[place] + 1
    return count


def sampled_cycles(accepted: Tensor, overlap: Tensor, steps: int) -> float:
    """The same for a chain that is drawn and then verified by rejection sampling.

    Both are [depths, N]. A token that the target drew from p was an `accepted` draft from q with
    the chance min(1, q / p). Before it was drawn, that chance was the `overlap` of p and q.
    """
    depths = torch.arange(steps).clamp(max=len(accepted) - 1)
    chances, means = (x.cpu().double()[depths].T.numpy() for x in (accepted, overlap))
    at_step = np.eye(steps + 1)[0]  # the chance that this token is that step of its cycle
    count = 0.0
    for chance, mean in zip(chances[1:], means[1:], strict=True):
        # The second term has the mean 0, and takes out most of the luck in the target's own draws.
        count += at_step[0] + at_step[:-1] @ (chance - mean)
        goes_on = at_step[:-1] * chance
        at_step = np.append(1 - goes_on.sum(), goes_on)
    return float(count)
