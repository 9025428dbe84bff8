"""What --speculative-rdk-record adds to a cycle at d 4,096, early on, when it is most.

Beside an engine's cycle, this is smaller than the difference between two starts of one engine.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import typer

from experiments.common import record
from rdk.kernels.context import History
from rdk.output_layer import OutputLayer
from rdk.serving.engine import Cycle
from rdk.serving.recorder import Recorder
from rdk.serving.tap import Tap
from rdk.stats.accumulator import Accumulator
from rdk.store.manifest import Models
from rdk.store.record import RecordManifest, RecordWriter

CYCLES = 3000


def main() -> None:
    weight, results = torch.randn(8, 4096, device="cuda", dtype=torch.float16), []
    for steps, topk, batch in [(5, 8, 1), (5, 8, 8), (3, 1, 1), (3, 1, 8)]:
        with TemporaryDirectory() as folder:
            writer = RecordWriter(
                Path(folder),
                OutputLayer(weight, 8),
                RecordManifest(models=Models(""), vocab_size=8),
            )
            tap = Tap(OutputLayer(weight, 8), steps, topk)
            recording = Recorder(Accumulator(weight, 8), writer.save, tap)
            states = torch.randn(batch, topk, 4096, device="cuda", dtype=torch.float16)
            history, slots = History(batch, 8, states.device), torch.arange(batch, device="cuda")
            tokens = torch.randint(8, (batch, steps + 1), device="cuda")
            counts = torch.full_like(slots, 2)
            for _ in range(2):  # the first warms up
                torch.cuda.synchronize()
                started = time.perf_counter()
                for number in range(CYCLES):
                    for depth in range(steps):
                        tap.on_states(depth, states if depth else states[:, :1], None)
                    requests = [f"{number // 50}-{row}" for row in range(batch)]
                    history.extend(slots, tokens, counts)
                    cycle = Cycle(requests, tokens, counts, history.context(slots))
                    recording.on_cycle(cycle, tap.lessons(cycle))
                torch.cuda.synchronize()
                cycle_ms = 1000 * (time.perf_counter() - started) / CYCLES
            started = time.perf_counter()
            recording.save(0)
            row = dict(
                steps=steps,
                topk=topk,
                batch=batch,
                cycle_ms=cycle_ms,
                save_seconds=time.perf_counter() - started,
            )
        print(row)
        results.append(row)
    record("record_cost", weights="random", results=results)


if __name__ == "__main__":
    typer.run(main)
