"""What RDK asks of a server's scheduler thread, in µs of the host's time, at Llama-3.1-8B's shape.

Inside a CUDA graph the head costs the host nothing. After a prefill it runs outside one.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import typer

from experiments.clock import added_microseconds
from experiments.common import record
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.kernels.samples import FILLED
from rdk.output_layer import OutputLayer
from rdk.serving.audit import Audit
from rdk.serving.auto import from_weights
from rdk.serving.room import SAMPLED
from rdk.serving.tap import Tap

SIZE, DIM, BATCH = 128_256, 4096, 8


def on_host(work: Callable[[], object], then: Callable[[], object] = lambda: None) -> float:
    times = []
    for _ in range(40):
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
        then()
    return 1e6 * statistics.median(times)


@torch.no_grad()
def main() -> None:
    weight = torch.randn(SIZE, DIM, device="cuda", dtype=torch.bfloat16).mul_(0.02)
    output = OutputLayer.of(weight)
    torch.cuda.reset_peak_memory_stats()
    before, started = torch.cuda.memory_allocated(), time.perf_counter()
    head, tap = from_weights("boosted", output), Tap(output, 1024, teaches=True)
    start = dict(seconds=time.perf_counter() - started)
    start["peak_mb"] = (torch.cuda.max_memory_allocated() - before) / 1e6
    start["held_mb"] = (torch.cuda.memory_allocated() - before) / 1e6

    slots, hidden = torch.arange(BATCH, device="cuda"), 50 * output.rows(torch.arange(BATCH))
    prompt, audit = torch.randint(5000, [1000]).tolist(), Audit(head, output)
    for slot in range(BATCH):
        tap.history.start(slot, prompt, -slot - 1)
    context, tokens = tap.history.context(slots), torch.randint(5000, (BATCH, 4), device="cuda")
    verified = partial(tap.verified, slots, tokens, torch.full_like(slots, 2))
    note, filled = partial(tap.note, hidden, context), tap._samples.tally[FILLED]
    exact = head.given(context)
    assert isinstance(exact, SketchHead)
    exact.sketch_pays = lambda rows, top_only: False

    def with_tap(states: int) -> float:
        return added_microseconds(lambda: (filled.fill_(states), note(), verified()))

    host = {
        "a cycle": on_host(verified),
        "a request of 1,000 tokens": on_host(lambda: tap.history.start(BATCH, prompt)),
        "a sample": on_host(tap.take, tap.collect),
        "an audit": on_host(audit.logits),
        "a note": on_host(note),
        "the sketch after a prefill": on_host(lambda: head.given(context).argmax(hidden)),
        "the exact head there": on_host(lambda: exact.given(context).argmax(hidden)),
        "an engine's head there": on_host(lambda: (hidden @ weight.T).float().argmax(1)),
    }
    device = {
        "a note and a cycle, while the tap fills": with_tap(0),
        "the same once it is full": with_tap(SAMPLED),
        "an audit": added_microseconds(audit.logits),
    }
    print(start, host, device, sep="\n")
    record("host_time", weights="random", unit="µs", start=start, host=host, device=device)


if __name__ == "__main__":
    typer.run(main)
