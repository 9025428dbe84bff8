"""`rdk bench --ablate` at batch 1, on the prompts of cycle_time.py."""

import shlex
from pathlib import Path
from typing import Any

import typer

import rdk
from experiments.common import record, stratified
from experiments.cycle_time import workload_of

_KEPT = ("head", "throughputs", "token_ms", "accept_length", "speedup", "speedup_interval")


def sections(found: dict[str, Any]) -> dict[str, Any]:
    rows = [{key: row[key] for key in (*_KEPT, "identical")} for row in found["results"]]
    return dict(prompts=found["settings"]["prompts"], results=rows)


def main(spec_bench: Path, bundle: Path, server_args: str = "") -> None:
    flags = [*shlex.split(server_args), "--max-running-requests", "1"]
    workload = workload_of(stratified(spec_bench, 2))
    found = rdk.ablate(bundle, flags, workload, rows=["boosted"], repeats=2)
    print(found.advice)
    record("bench_ablate", **sections(found.to_json()))


if __name__ == "__main__":
    typer.run(main)
