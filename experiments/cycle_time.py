"""Cycles and speed-ups in real SGLang, beside what `rdk compare` promises on the same prompts.

The requests, the engine and the intervals are those of `rdk bench`. But the engines start side by
side, which needs memory for all of them, and are then timed one at a time at each batch size.
"""

import json
import multiprocessing
import shlex
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import typer

import rdk
from experiments.common import SMOL_135M, record, stratified
from experiments.random_models import SHAPES
from rdk.models.config_file import ConfigFile
from rdk.serving.benchmark import Bench
from rdk.serving.engine import AUTO, Batch, Options, launcher_of
from rdk.serving.process import Job
from rdk.serving.race import Race
from rdk.sglang.job import _started
from rdk.sglang.launcher import head_flags, model_flags
from rdk.store.manifest import Models, Serving

BATCHES = (1, 8)
NEW_TOKENS = 96
_QWEN = SHAPES["qwen3-4b"] | dict(architectures=["Qwen3ForCausalLM"], dtype="bfloat16")
_BLOCK = dict(mask_token_id=151_669, target_layer_ids=[1, 9, 17, 25, 33])
CONFIGS = {
    "qwen3-4b": _QWEN,
    "qwen3-0.6b": _QWEN
    | dict(hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, num_attention_heads=16),
    "qwen3-eagle": _QWEN | dict(architectures=["Qwen3ForCausalLMEagle"], num_hidden_layers=1),
    "qwen3-dflash": _QWEN
    | dict(architectures=["DFlashDraftModel"], num_hidden_layers=5, block_size=16)
    | dict(num_target_layers=36, dflash_config=_BLOCK),
}
SIZES = dict(CONFIGS)
# With dummy weights, for qwen3-4b: the drafter, its kind and tree, and the heads.
DUMMIES = [
    ("qwen3-eagle", "EAGLE", "3/1/4", ["full", AUTO]),
    ("qwen3-dflash", "DFLASH", "15/1/16", ["full"]),
    ("qwen3-0.6b", "STANDALONE", "3/1/4", ["full"]),
]


class Case(NamedTuple):
    pair: tuple[str, str, str]  # the target, the drafter and the tree
    head: str
    flags: list[str]
    bench: Bench


def serve(flags: list[str], timed: Batch, parent: Connection) -> None:
    with _started(flags) as (generate, environment):

        def run(batch: Batch, size: int) -> Job:
            started, groups = time.perf_counter(), range(0, len(batch), size)
            answers = [own for i in groups for own in generate(batch[i : i + size])[0]]
            return Job(environment, time.perf_counter() - started, answers, {})

        for size in BATCHES:  # kernels are compiled for each length of prompt
            run([(ids, sampling | {"max_new_tokens": 4}) for ids, sampling in timed], size)
        parent.send("ready")
        parent.recv()
        parent.send([run(timed, size) for size in BATCHES])
        parent.recv()


def _noted(model: str) -> str:
    """Its short name, under which its sizes go into the results."""
    config = ConfigFile.of(model)
    sizes = {key: x for key, x in config.fields.items() if key in {*_QWEN, "draft_vocab_size"}}
    SIZES[Path(model).name] = sizes
    return Path(model).name


def workload_of(prompts: Path) -> rdk.Workload:
    count = len(prompts.read_bytes().splitlines())
    lengths: dict[str, Any] = dict(sharegpt_output_len=NEW_TOKENS, disable_ignore_eos=True)
    return rdk.Workload("sharegpt", str(prompts), count, apply_chat_template=True, **lengths)


def real_cases(named: list[str], prompts: Path, heads: list[str], repeats: int) -> list[Case]:
    workload, cases = workload_of(prompts), []
    for folder, _, tree in (name.rpartition(":") for name in named):
        models = rdk.open_bundle(folder).about.models
        flags = model_flags(models, Serving(tree))
        pair = _noted(models.target), _noted(str(models.draft)), tree
        bench = Bench(launcher_of(), flags, workload)
        for head in repeats * ["full", *heads]:
            own = [] if head == "full" else head_flags(Options(folder, head), flags)
            cases.append(Case(pair, head, flags + own, bench))
    return cases


def dummy_cases(folder: Path, prompts: Path) -> list[Case]:
    for name, config in CONFIGS.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    workload, cases = rdk.Workload("random", str(prompts), 8, None, None, 128, 48, 1.0), []
    for draft, kind, tree, heads in DUMMIES:
        flags = model_flags(Models(f"{folder}/qwen3-4b", f"{folder}/{draft}", kind), Serving(tree))
        flags += ["--load-format", "dummy", "--tokenizer-path", SMOL_135M]
        bench = Bench(launcher_of(), flags, workload)
        for head in heads:
            own = [] if head == "full" else head_flags(Options(head), flags)
            cases.append(Case(("qwen3-4b", draft, tree), head, flags + own, bench))
    return cases


def promised(named: list[str], prompts: Path, heads: list[str]) -> list[dict[str, Any]]:
    rows = []
    for (folder, _, tree), batch in product((name.rpartition(":") for name in named), BATCHES):
        setting: dict[str, Any] = dict(tree=tree, batch=batch, max_new_tokens=NEW_TOKENS)
        found = rdk.compare(folder, prompts=prompts, heads=heads, **setting).to_json()
        pair = {key: Path(found["settings"][key]).name for key in ("target", "draft")}
        kept = ("head", "microseconds", "expected_length", "speedup", "speedup_interval")
        rows += [pair | setting | {key: row.get(key) for key in kept} for row in found["results"]]
    return rows


def figures(runs: dict[Any, dict[str, list[rdk.Benchmark]]]) -> list[dict[str, Any]]:
    rows = []
    for (target, draft, tree, batch), heads in runs.items():
        for head, own in heads.items():
            first, cycles = own[0], [[a for a in run.answers if a.seconds] for run in own]
            tokens = first.total_input_tokens + first.total_output_tokens / 2
            row = dict(target=target, draft=draft, tree=tree, batch=batch, head=head)
            row["context"] = round(tokens / first.successful_requests)
            row["cycle_ms"] = [
                1000 * sum(a.seconds or 0 for a in run) / sum(a.cycles for a in run)
                for run in cycles
            ]
            row["accept_length"] = fmean(run.accept_length or 1 for run in own)
            row["token_ms"] = [run.token_ms for run in own]
            row["output_throughput"] = [run.output_throughput for run in own]
            if head != "full" and min(len(own), len(heads.get("full", ()))) > 1:
                gain = Race(heads).speedup(head, "full")
                row |= {"speedup": gain.value, "speedup_interval": [gain.low, gain.high]}
            rows.append(row)
    return rows


def main(
    spec_bench: Path,
    bundles: Annotated[list[str], typer.Argument(help="Each as DIR:TREE.")],
    heads: str = "sketch,boosted",
    repeats: int = 2,
    each: Annotated[int, typer.Option(help="Prompts from each category.")] = 2,
    dummies: Annotated[bool, typer.Option(help="Add larger shapes with dummy weights.")] = True,
    server_args: Annotated[str, typer.Option(help="More flags for SGLang.")] = "",
    patience: Annotated[float, typer.Option(help="Seconds for all to start.")] = 600,
) -> None:
    prompts = stratified(spec_bench, each)
    more = ["--disable-radix-cache", "--sleep-on-idle", *shlex.split(server_args)]
    more += ["--max-running-requests", str(max(BATCHES))]
    spawn, engines = multiprocessing.get_context("spawn"), []
    runs: dict[Any, dict[str, list[rdk.Benchmark]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        cases = real_cases(bundles, prompts, heads.split(","), repeats)
        for case in cases + (dummy_cases(Path(folder), prompts) if dummies else []):
            ours, theirs = spawn.Pipe()
            arguments = case.flags + more, case.bench.timed, theirs
            (process := spawn.Process(target=serve, args=arguments)).start()
            theirs.close()
            engines.append((case, ours, process))
        deadline, ready = time.monotonic() + patience, []
        promises = promised(bundles, prompts, heads.split(","))
        print(*promises, sep="\n", flush=True)
        for case, pipe, process in engines:
            with suppress(EOFError):
                if pipe.poll(max(deadline - time.monotonic(), 0)) and pipe.recv():
                    ready.append((case, pipe))
                    continue
            print("did not start:", case.pair, case.head, flush=True)
            process.terminate()
        print("timing", len(ready), "engines", flush=True)
        for case, pipe in ready:
            with suppress(EOFError, BrokenPipeError):
                pipe.send("go")
                for size, job in zip(BATCHES, pipe.recv(), strict=True):
                    runs[*case.pair, size][case.head].append(case.bench.result(job, case.flags))
                found = dict(promised=promises, results=figures(runs))
                record("cycle_time", configs=SIZES, engine=shlex.join(more), **found)
        print(*figures(runs), "timed", sep="\n", flush=True)
        for _, pipe, _ in engines:
            with suppress(BrokenPipeError):
                pipe.send("stop")


if __name__ == "__main__":
    typer.run(main)
