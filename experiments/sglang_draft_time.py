"""Draft time for each cycle in real SGLang, by CUDA events: full head, a map of 32,768, the sketch.

A cycle's draft time is that of its two draft stages. Engines start side by side, which needs
memory for all of them, and are then timed one at a time.
"""

import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from statistics import mean, median
from typing import Annotated, Any

import torch
import typer

import rdk
from experiments.common import record
from experiments.context_time import CANDIDATES, HOT
from rdk.drafters.kinds import TreeShape
from rdk.drafters.pair import load_pair
from rdk.heads.sketch.fit import FittedSketch, SketchFitter
from rdk.heads.sketch.tune import hot_order
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource
from rdk.serving.hooks import after, around
from rdk.store.contents import statistics_of, write_bundle
from rdk.store.sketch_file import StoredSketch

BATCHES = (1, 8)
STAGES = ("draft", "_draft_extend_for_decode")


def timed_scheduler(*args: Any, **kwargs: Any) -> None:
    """SGLang's scheduler, which on each cache flush writes the times since the last."""
    from sglang.srt.managers import scheduler

    events: dict[str, list[tuple[int, Any, Any]]] = {stage: [] for stage in STAGES}

    def instrument(_: None, self: Any) -> None:
        for stage in STAGES:

            def timed(
                original: Any, batch: Any, *more: Any, stage: str = stage, **named: Any
            ) -> Any:
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                start.record()
                result = original(batch, *more, **named)
                end.record()
                events[stage].append((len(batch.reqs), start, end))
                return result

            around(self.draft_worker.draft_worker, stage, timed)

    def write(*_: object, **__: object) -> None:
        torch.cuda.synchronize()
        first, second = (events[stage] for stage in STAGES)
        rows = [
            (
                size,
                start.elapsed_time(end) + other[1].elapsed_time(other[2]),
                start.elapsed_time(following[1]),
            )
            for (size, start, end), other, following in zip(first, second, first[1:], strict=False)
        ]
        Path(os.environ["RDK_TIMES"]).write_text(json.dumps(rows))
        first.clear()
        second.clear()

    after(scheduler.Scheduler, "__init__", lambda result, self, *_, **__: instrument(result, self))
    after(scheduler.Scheduler, "flush_cache", write)
    scheduler.run_scheduler_process(*args, **kwargs)


def serve(
    name: str, tree: str, arguments: dict[str, Any], started: Any, turn: Any, out: Path
) -> None:
    from sglang.srt.entrypoints.engine import Engine

    os.environ["RDK_TIMES"] = str(times := out.with_suffix(".times"))
    Engine.run_scheduler_process_func = staticmethod(timed_scheduler)
    prompts = torch.randint(
        1000, 100_000, (max(BATCHES), 128), generator=torch.Generator().manual_seed(0)
    )

    def run(batch: int, tokens: int) -> list[list[float]]:
        sampling = dict(temperature=0, max_new_tokens=tokens, ignore_eos=True)
        engine.generate(input_ids=prompts[:batch].tolist(), sampling_params=sampling)
        time.sleep(0.1)
        engine.flush_cache()
        return [row[1:] for row in json.loads(times.read_text()) if row[0] == batch]

    try:
        engine = Engine(**arguments)
        for batch in BATCHES:
            run(batch, 8)
    finally:
        started.wait(500)
    rows = []
    with turn:
        for batch in BATCHES:
            draft, cycle = zip(*run(batch, 140), strict=True)
            # The cycle's mean, so that what recording does once in many cycles is in it.
            figures = {"draft_ms": median(draft), "cycle_ms": mean(cycle)}
            rows.append({"head": name, "tree": tree, "batch": batch, **figures})
            print(rows[-1], flush=True)
    out.write_text(json.dumps(rows))
    started.wait(500)
    engine.shutdown()


def refitted(bundle: rdk.Bundle, ranks: list[int], folder: Path) -> dict[str, Path]:
    """On random weights no rank drafts well, so the build's own choice means nothing."""
    models, statistics = bundle.about.models, statistics_of(bundle)
    drafter = load_pair(
        ModelSource(models.target), models.draft, LoadOptions.choose("cuda", "float16")
    ).drafter
    assert drafter is not None
    fitter = SketchFitter(drafter.output, statistics.drafter)
    hot = hot_order(statistics, drafter.output)
    for rank in ranks:
        sketch = StoredSketch.of(
            FittedSketch(fitter.fit(rank), hot[:HOT], CANDIDATES), drafter.output
        )
        write_bundle(folder / str(rank), bundle.about, statistics, sketch)
    return {f"sketch, rank {rank}": folder / str(rank) for rank in ranks}


def main(
    bundle: Path,
    rank: Annotated[list[int] | None, typer.Option(help="Refit the sketch at this rank.")] = None,
    engine: Annotated[str, typer.Option(help="More Engine arguments, as JSON.")] = "{}",
    weights: Annotated[str, typer.Option(help="real or random, for the record.")] = "random",
) -> None:
    models, results = rdk.open_bundle(bundle).manifest["models"], []
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rdk.write_map(bundle, folder / "map.pt", size=32_768)
        heads: dict[str, dict[str, str]] = {
            "full": {},
            "map": {"speculative_token_map": str(folder / "map.pt")},
        }
        sketches = refitted(rdk.open_bundle(bundle), rank, folder) if rank else {"sketch": bundle}
        heads |= {name: {"speculative_rdk_head": str(path)} for name, path in sketches.items()}
        torch.cuda.empty_cache()
        heads["full, recording"] = {"speculative_rdk_record": str(folder / "record")}
        for shape in (TreeShape(5, 8, 64), TreeShape(3, 1, 4)):
            common = dict(
                model_path=models["target"],
                speculative_algorithm=models["algorithm"],
                speculative_draft_model_path=models["draft"],
                speculative_num_steps=shape.steps,
                speculative_eagle_topk=shape.topk,
                speculative_num_draft_tokens=shape.tokens,
                dtype="float16",
                cuda_graph_bs_decode=list(BATCHES),
                max_running_requests=max(BATCHES),
                max_total_tokens=8192,
                context_length=1024,
            )
            started, turn = context.Barrier(len(heads)), context.Lock()
            outs = [folder / f"{shape.steps}-{index}.json" for index in range(len(heads))]
            processes = [
                context.Process(
                    target=serve,
                    args=(
                        head,
                        str(shape),
                        common | flags | json.loads(engine),
                        started,
                        turn,
                        out,
                    ),
                )
                for (head, flags), out in zip(heads.items(), outs, strict=True)
            ]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
            results += [row for out in outs for row in json.loads(out.read_text())]
    record("sglang_draft_time", weights=weights, engine=json.loads(engine), results=results)


if __name__ == "__main__":
    typer.run(main)
