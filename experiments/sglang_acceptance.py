"""Accept length in real SGLang, for the drafter as it comes and with each head.

All engines run at once, so nothing here is a time.
"""

import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

import rdk
from experiments.common import record
from rdk.evaluate.results import Row, fill_figures
from rdk.models.causal import CausalLM
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource
from rdk.serving.benchmark import Bench, Benchmark
from rdk.serving.engine import launcher_of
from rdk.serving.workload import Request
from rdk.sglang.launcher import model_flags
from rdk.store.bundle import MAPS

NEW_TOKENS = 128


def head_flags(bundle: Path, head: str) -> list[str]:
    if head in MAPS:
        return ["--speculative-token-map", str(bundle / MAPS[head])]
    ours = ["--speculative-rdk-head", str(bundle), "--speculative-rdk-method", head]
    return [] if head == "full" else ours


@torch.no_grad()
def against_plain(
    target: CausalLM, requests: Sequence[Request], run: Benchmark, plain: Benchmark
) -> dict[str, float]:
    """In 16 bits, a batch of another shape can round a near tie the other way, and the answers then
    part. The gap is between the two tokens' float32 logits at that place."""
    gaps = []
    for request, ours, theirs in zip(requests, run.answers, plain.answers, strict=True):
        for place, pair in enumerate(zip(ours.tokens, theirs.tokens, strict=False)):
            if pair[0] != pair[1]:
                ids = torch.tensor([request.ids + ours.tokens[:place]], device=target.device)
                logits = target.logits(target.forward(ids, use_cache=False).hidden[:, -1])[0]
                gaps.append(abs(float(logits[pair[0]] - logits[pair[1]])))
                break
    return {"same_as_plain": len(requests) - len(gaps), "widest_gap": max(gaps, default=0.0)}


def figures(runs: dict[str, Benchmark], requests: Sequence[Request]) -> list[dict[str, Any]]:
    rows = [Row(head, None, 0) for head in runs]
    counts = [np.array([(len(a.tokens) - 1, a.cycles) for a in r.answers]) for r in runs.values()]
    sums = [{"committed": 1.0 * own[:, 0], "cycles": 1.0 * own[:, 1]} for own in counts]
    fill_figures(rows, sums, [request.category for request in requests], "accept_length")
    return [
        {
            "head": row.head,
            "accept_length": row.figures["accept_length"].value,
            "gain": (kept := row.figures["retention"]).value - 100,
            "gain_interval": [kept.low - 100, kept.high - 100],
            "gain_by_category": {k: f["retention"].value - 100 for k, f in row.categories.items()},
        }
        for row in rows
    ]


def main(
    name: str,
    bundle: Path,
    prompts: Path,
    heads: Annotated[str, typer.Option(help="Heads, or rankings of maps.")] = "sketch,boosted",
    tree: str = "3/1/4",
    temperature: float = 0.0,
    plain: Annotated[bool, typer.Option(help="Check answers against plain decoding.")] = False,
    compare: Annotated[bool, typer.Option(help="Add what `rdk compare` says.")] = False,
    server_args: Annotated[str, typer.Option(help="More flags for SGLang.")] = "",
) -> None:
    about, names = rdk.open_bundle(bundle).about, ["full", *heads.split(",")]
    alone = ["--model-path", about.models.target, *shlex.split(server_args)]
    shape = rdk.TreeShape.parse(tree, "").server_args()
    common = [*model_flags(about.models, about.serving), *shape, *shlex.split(server_args)]
    workload = rdk.Workload(
        dataset_path=str(prompts),
        num_prompts=len(prompts.read_bytes().splitlines()),
        sharegpt_output_len=NEW_TOKENS,
        apply_chat_template=True,
        disable_ignore_eos=True,
        skip_warmup=True,
        extra_request_body={"temperature": temperature},
    )
    bench, said = Bench(launcher_of(), alone, workload), {}
    flags = {head: common + head_flags(bundle, head) for head in names}
    with ThreadPoolExecutor(len(names) + 1) as pool:
        jobs = {
            key: pool.submit(bench.run, own, lambda line: None)
            for key, own in (flags | ({"plain": alone} if plain else {})).items()
        }
        if compare:
            maps, others = [n for n in names if n in MAPS], [n for n in names if n not in MAPS]
            ours = rdk.compare(
                bundle, prompts=prompts, heads=others + ["pruned"] * bool(maps), by=maps
            )
            said = {row.map or row.head: row.figures["retention"].value for row in ours.results}
    runs = {head: jobs[head].result() for head in names}
    results = figures(runs, bench.requests)
    target = CausalLM(ModelSource(about.models.target), LoadOptions.choose(None, "float32"))
    for row, run in zip(results, runs.values(), strict=True):
        row |= {"compare_retention": said[row["head"]]} if compare else {}
        row |= against_plain(target, bench.requests, run, jobs["plain"].result()) if plain else {}
        print(row, flush=True)
    record(
        f"sglang_acceptance_{name}",
        weights="real",
        setting=dict(tree=tree, temperature=temperature, prompts=workload.num_prompts),
        sketch=str(about.sketch),
        additions=about.boost and about.boost.kept,
        results=results,
    )


if __name__ == "__main__":
    typer.run(main)
