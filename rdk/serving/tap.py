"""The states that go through a server's draft head, and what the target made of them."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rdk.kernels import samples as layout
from rdk.kernels.choice import tap_kernels_for
from rdk.kernels.context import MATCHES, Context, History
from rdk.kernels.samples import Samples
from rdk.output_layer import OutputLayer
from rdk.serving.room import AUDITED, SAMPLED

# On the host: "hidden", the state; "ids", the target's token there, or -1 if it never got so far;
# the context's "matches" and their "evidence"; whether the row is "held_out" from fitting; and the
# number of its request, under "requests".
Lessons = dict[str, Tensor]


class Taken(NamedTuple):
    states: Tensor  # on the device
    lessons: Lessons | None
    tally: list[int]  # as in `Samples`. All but the first count from the server's start


class Tap:
    """The engine's CUDA graphs fill it. Between two `take`s, the host has one launch a cycle."""

    def __init__(self, output: OutputLayer, slots: int, teaches: bool) -> None:
        """Unless it `teaches`, its states are for the audit alone."""
        device, size = output.device, SAMPLED if teaches else 2 * AUDITED
        self.history, self._teaches = History(slots, output.vocab_size, device), teaches
        self._samples = Samples.empty(size, output.rows(torch.arange(1)).to(output.dtype))
        self._foreign = output.foreign.to(device, torch.int8)
        self._kernels = tap_kernels_for(device)
        self._streams: Any = torch.get_device_module(device)
        self._stream = self._streams.Stream()
        with torch.inference_mode(False):
            pinned = partial(torch.empty_like, device="cpu", pin_memory=device.type == "cuda")
            self._staged = Samples(*map(pinned, self._samples))
            self._spare = Samples(*map(torch.empty_like, self._samples))
        self._thread = ThreadPoolExecutor(1, "rdk-tap")
        self._taken: Future[Taken] | None = None

    def note(self, hidden: Tensor, context: Context) -> None:
        self._kernels.note(self._samples, self.history, context, hidden)

    def verified(self, slots: Tensor, tokens: Tensor, counts: Tensor) -> None:
        arguments = slots, tokens, counts, self._foreign, self._teaches
        self._kernels.verified(self._samples, self.history, *arguments)

    def steps(self) -> list[int]:
        """The draft steps so far at depth 0, and those deeper. It waits for the device."""
        return self._samples.tally[layout.FIRST_STEPS : layout.LATER_STEPS + 1].tolist()

    def take(self) -> None:
        """Empty it, over the last `Taken.states`. What it held goes to the host, for `collect`."""
        torch._foreach_copy_(list(self._spare), list(self._samples))
        self._samples.tally[layout.FILLED].zero_()
        (copied := self._streams.Event()).record()
        self._taken = self._thread.submit(self._on_host, self._spare, copied)

    def collect(self) -> Taken | None:
        taken, self._taken = self._taken, None
        return None if taken is None else taken.result()

    def _on_host(self, held: Samples, copied: Any) -> Taken:
        copied.synchronize()
        with self._streams.stream(self._stream):
            filled = (tally := self._staged.tally.copy_(held.tally).tolist())[layout.FILLED]
            if not (self._teaches and filled):
                return Taken(held.states[:filled], None, tally)
            states, keys, _, ids, matches, evidence = (
                staged[:filled].copy_(own[:filled]).clone()
                for staged, own in zip(self._staged[:-1], held, strict=False)
            )
        requests = keys >> layout.REQUEST_SHIFT
        # One in six stretches of a request is held out, as neighbouring states resemble each other.
        stretches = (keys & (1 << layout.REQUEST_SHIFT) - 1) >> layout.LENGTH_SHIFT + 3
        lessons = dict(
            hidden=states, ids=ids, matches=matches, evidence=evidence, requests=requests
        )
        lessons["held_out"] = (requests + stretches) % 6 == 0
        return Taken(held.states[:filled], lessons, tally)


def without_context(hidden: Tensor, ids: Tensor) -> Lessons:
    return {
        "hidden": hidden,
        "ids": ids,
        "matches": torch.full([len(ids), MATCHES], -1),
        "evidence": torch.zeros(len(ids), MATCHES, 3),
        "held_out": torch.arange(len(ids)) % 6 == 0,
    }
