"""What `auto` costs beside a bundle of the same setting, in real SGLang, for a chain at batch 8.

Whole cycles differ by more than 1% between two starts of one engine. So the steady cost is read
from the draft stages, which hold all of RDK's work, and is set against the cycle. The early
cycles are those until the first refit has been swapped in.
"""

import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean, median
from typing import Annotated, Any

import torch
import typer
from safetensors import safe_open

from experiments.common import record
from experiments.sglang_draft_time import timed_scheduler
from rdk.heads.boosted.numbers import Boost, Numbers, Variant
from rdk.heads.sketch.quick import quick_fit
from rdk.models.source import ModelSource
from rdk.output_layer import OutputLayer
from rdk.serving import install
from rdk.serving.audit import Audit
from rdk.serving.hooks import after, around
from rdk.serving.learner import Learner
from rdk.serving.monitor import Monitor
from rdk.serving.room import room_for
from rdk.stats.statistics import Statistics
from rdk.store.contents import write_bundle
from rdk.store.manifest import Manifest, Models, Settings, Text
from rdk.store.sketch_file import StoredSketch

BATCH, CYCLES = 8, 1024


def scheduler(*args: Any, **kwargs: Any) -> None:
    """It notes RDK's share of start-up. Once told to, a cache flush ages the traffic."""
    from sglang.srt.managers.scheduler import Scheduler

    notes, learners = {"start_seconds": 0.0, "peak_mb": 0.0}, list[Learner]()

    def timed(original: Any, *more: Any) -> Any:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        started, held = time.monotonic(), torch.cuda.memory_allocated()
        result = original(*more)
        torch.cuda.synchronize()
        notes["start_seconds"] += time.monotonic() - started
        notes["peak_mb"] = max(notes["peak_mb"], (torch.cuda.max_memory_allocated() - held) / 1e6)
        return result

    def audited(original: Any, audit: Audit) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        original(audit)
        end.record()
        audits.append((start, end))

    def flushed(*_: object, **__: object) -> None:
        for learner in learners if Path(os.environ["RDK_TIMES"] + ".aged").exists() else ():
            learner.settle()
            learner._tap.positions = learner._fitted_at = 1 << 20
        torch.cuda.synchronize()
        notes["audit_ms"] = median([start.elapsed_time(end) for start, end in audits] or [0])
        Path(os.environ["RDK_TIMES"] + ".notes").write_text(json.dumps(notes))

    audits: list[tuple[Any, Any]] = []
    around(install, "_install", timed)
    around(Monitor, "rehearse", timed)
    around(Audit, "_start", audited)
    after(Learner, "__init__", lambda _, learner, *__: learners.append(learner))
    after(Scheduler, "flush_cache", lambda *_, **__: flushed() if audits else None)
    timed_scheduler(*args, **kwargs)


def serve(arguments: dict[str, Any], times: Path, together: Any, turn: Any) -> dict[str, Any]:
    from sglang.srt.entrypoints.engine import Engine

    os.environ["RDK_TIMES"] = str(times)
    Engine.run_scheduler_process_func = staticmethod(scheduler)
    prompts = torch.randint(1000, 100_000, (BATCH, 128)).tolist()

    def run(tokens: int) -> list[list[float]]:
        sampling = dict(temperature=0, max_new_tokens=tokens, ignore_eos=True)
        engine.generate(input_ids=prompts, sampling_params=sampling)
        time.sleep(0.02)
        engine.flush_cache()
        return [row[1:] for row in json.loads(times.read_text()) if row[0] == BATCH]

    def said() -> Any:
        return engine.get_server_info()["internal_states"][0]["rdk"]

    try:
        engine = Engine(**arguments)
        run(6)
    finally:
        together.wait(500)
    with turn:
        started, early = time.monotonic(), [cycle for _, cycle in run(CYCLES)]
        while said()["bundle"] == "auto" and not any(said()["refits"].values()):
            early += [cycle for _, cycle in run(CYCLES)]
        first = {"early_seconds": time.monotonic() - started, "early_refits": said()["refits"]}
        Path(f"{times}.aged").touch()
        run(16)
        draft, cycle = zip(*run(CYCLES), strict=True)
    about = {key: said()[key] for key in ("rank", "refits")}
    engine.shutdown()
    notes: dict[str, Any] = json.loads(Path(f"{times}.notes").read_text())
    first |= {"early_cycle_ms": mean(early), "longest_early_cycle_ms": max(early)}
    steady = {"draft_ms": mean(draft), "cycle_ms": mean(cycle), "longest_cycle_ms": max(cycle)}
    return about | notes | first | steady


def write_like_auto(folder: Path, models: Models) -> tuple[int, int]:
    """A bundle whose boosted head has the setting of `auto`. Returns the head's shape."""
    files = (safe_open(file, "pt", "cuda") for file in Path(models.target).glob("*.safetensors"))
    key = "lm_head.weight"
    output = OutputLayer.of(next(file.get_tensor(key) for file in files if key in set(file.keys())))
    numbers = Numbers(weights=[0.0] * 7)
    about = Manifest(
        models=models,
        data=Text([], [], 0, 0),
        settings=Settings(32_768),
        boost=Boost("context", 0, {"context": Variant(numbers, numbers, 1, None)}),
        vocabulary=ModelSource(models.target).vocabulary,
    )
    sketch = StoredSketch.of(quick_fit(output), output)
    write_bundle(folder, about, Statistics.empty(len(output)), sketch)
    return len(output), output.dim


def main(
    target: Annotated[Path, typer.Argument(help="What random_models.py saved.")],
    draft: Path,
    engine: Annotated[str, typer.Option(help="More Engine arguments, as JSON.")] = "{}",
) -> None:
    common = dict(
        model_path=str(target),
        speculative_algorithm="EAGLE",
        speculative_draft_model_path=str(draft),
        speculative_num_steps=3,
        speculative_eagle_topk=1,
        speculative_num_draft_tokens=4,
        cuda_graph_bs_decode=[BATCH],
        max_running_requests=BATCH,
        max_total_tokens=16_384,
    ) | json.loads(engine)
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as name,
        spawn.Manager() as manager,
        ProcessPoolExecutor(2, spawn) as pool,
    ):
        heads = {"auto": "auto", "bundle": f"{name}/bundle"}
        shape = write_like_auto(Path(heads["bundle"]), Models(str(target), str(draft), "EAGLE"))
        torch.cuda.empty_cache()
        meeting = manager.Barrier(2), manager.Lock()
        jobs = {
            head: pool.submit(
                serve, common | {"speculative_rdk_head": flag}, Path(name, f"{head}.json"), *meeting
            )
            for head, flag in heads.items()
        }
        results = [{"head": head} | job.result() for head, job in jobs.items()]
    print(*results, sep="\n")
    record("auto_cost", weights="random", set_aside_mb=sum(room_for(*shape)) / 1e6, results=results)


if __name__ == "__main__":
    typer.run(main)
