"""What a bundle holds, what it measured, and how to serve with it."""

import shlex
from typing import Any

from rich import box
from rich.table import Table

import rdk
from rdk_cli.console import out, say

_TREES = {"EAGLE": (5, 8, 64), "STANDALONE": (3, 1, 4)}  # steps, top-k, draft tokens
_MAPS = {"freq": "by frequency", "var": "by variance", "blend": "recommended"}


def summarise(bundle: "rdk.Bundle") -> None:
    from rdk.bundle import MAPS

    manifest = bundle.manifest
    models, results = manifest["models"], manifest["results"]
    say(f"{bundle.path}: {models['target']}, {manifest['data']['tokens']:,} tokens")
    if results:
        out.print(_table(manifest))
        drafter = "" if models["draft"] else ", with the target as its own drafter"
        say(f"Retention is measured on {results['positions']:,} held-out positions{drafter}.")

    if models["draft"]:
        say("\nServe with the sketch head:")
        head = ["--speculative-rdk-head", str(bundle.path.resolve())]
        say(_serve(models["target"], models["algorithm"], models["draft"], head))
    else:
        token_map = bundle.path.resolve() / MAPS["blend" if results else "freq"]
        say("\nServe with the map and your EAGLE drafter:")
        say(_serve(models["target"], "EAGLE", "DRAFT", ["--speculative-token-map", str(token_map)]))
        say("\nFor the sketch head, which still drafts rare tokens, run `rdk build` with --draft.")


def _table(manifest: dict[str, Any]) -> Table:
    heads, sketch = manifest["results"]["heads"], manifest["sketch"]
    names = {by: f"map of {manifest['settings']['size']:,}, {name}" for by, name in _MAPS.items()}
    if sketch:
        names["sketch"] = "sketch: rank {rank}, {hot} hot, {candidates} candidates".format(**sketch)
    table = Table("head", box=box.SIMPLE_HEAD)
    for column in ("bytes read", "of full", "retention"):
        table.add_column(column, justify="right")
    for name, row in heads.items():
        table.add_row(
            names.get(name, name),
            f"{row['bytes'] / 1e6:,.2f} MB",
            f"{row['bytes'] / heads['full']['bytes']:.3f}",
            "n/a" if row["retention"] is None else f"{row['retention']:.1f}%",
        )
    return table


def _serve(target: str, algorithm: str, draft: str, head: list[str]) -> str:
    steps, topk, tokens = _TREES[algorithm]
    return "  " + shlex.join(
        [
            *("sglang", "serve", "--model-path", target),
            *("--speculative-algorithm", algorithm, "--speculative-draft-model-path", draft),
            *("--speculative-num-steps", str(steps), "--speculative-eagle-topk", str(topk)),
            *("--speculative-num-draft-tokens", str(tokens), *head),
        ]
    )
