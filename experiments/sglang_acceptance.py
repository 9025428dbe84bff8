"""Accept length in real SGLang, beside what `rdk compare` says of the same heads and prompts.

All engines run at once, so nothing here is a time.
"""

import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer

import rdk
from experiments.common import record
from rdk.sglang.launcher import model_flags
from rdk.store.bundle import MAPS

NEW_TOKENS = 128


def main(
    name: str,
    bundle: Path,
    prompts: Path,
    tree: str = "5/8/64",
    server_args: Annotated[str, typer.Option(help="More flags for SGLang.")] = "",
) -> None:
    about, shape = rdk.open_bundle(bundle).about, rdk.TreeShape.parse(tree, "")
    common = [
        *model_flags(about.models, about.serving),
        *shape.server_args(),
        *shlex.split(server_args),
    ]
    maps = [] if about.models.algorithm == "EAGLE3" else ["freq", "blend"]
    heads: dict[tuple[str, str | None], list[str]] = {
        ("full", None): [],
        ("sketch", None): ["--speculative-rdk-head", str(bundle)],
        **{("pruned", by): ["--speculative-token-map", str(bundle / MAPS[by])] for by in maps},
    }
    workload = rdk.Workload(
        dataset_path=str(prompts),
        num_prompts=len(prompts.read_bytes().splitlines()),
        sharegpt_output_len=NEW_TOKENS,
        apply_chat_template=True,
        disable_ignore_eos=True,
        skip_warmup=True,
    )
    with ThreadPoolExecutor(len(heads)) as pool:
        runs = {key: pool.submit(rdk.bench, common + own, workload) for key, own in heads.items()}
        ours = rdk.compare(
            bundle,
            prompts=prompts,
            heads=list(dict.fromkeys(head for head, _ in heads)),
            by=maps,
            max_new_tokens=NEW_TOKENS,
        )
    results: list[dict[str, Any]] = []
    for row in ours.results:
        served = runs[row.head, row.map].result()
        results.append(
            {
                "head": row.head,
                "map": row.map,
                "cost": ours.cost(row),
                "retention": row.figures["retention"].value,
                "sglang_accept_length": served.accept_length,
            }
        )
        print(results[-1], flush=True)
    described = dict(tree=tree, prompts=workload.num_prompts, sketch=str(about.sketch))
    record(f"sglang_acceptance_{name}", weights="real", **described, results=results)


if __name__ == "__main__":
    typer.run(main)
