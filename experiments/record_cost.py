"""What --speculative-rdk-record adds to a cycle at d 4,096, in the steady state.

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
            recording = Recorder(Accumulator(weight, 8), writer.save, steps, topk)
            states = torch.randn(batch, topk, 4096, device="cuda", dtype=torch.float16)
            history, slots = History(batch, 8, states.device), torch.arange(batch, device="cuda")
            tokens = torch.randint(8, (batch, steps + 1), device="cuda")
            for _ in range(2):  # the first warms up
                torch.cuda.synchronize()
                started = time.perf_counter()
                for cycle in range(CYCLES):
                    for depth in range(steps):
                        recording.on_states(depth, states if depth else states[:, :1])
                    requests = [f"{cycle // 50}-{row}" for row in range(batch)]
                    history.extend(slots, tokens, 2)
                    recording.on_cycle(Cycle(requests, tokens[:, 0], history.context(slots)))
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
