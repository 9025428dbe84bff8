"""SGLang PR 9539's ablation, for every head and size, greedy and sampled; then true accept length.

The PR's five cases are `full`, and `pruned` and `prior` on the `freq` and `var` maps.
"""

from pathlib import Path
from typing import Annotated

import typer

import rdk
from experiments.common import SMOL_135M, SMOL_360M, built, record, rows_of, stratified
from experiments.rivals import Int4, SvdRescore
from rdk.heads.registry import HEADS

SIZES = [f"{100 / part}%" for part in (64, 32, 16, 8, 4, 2)]
SAMPLINGS = {"greedy": rdk.Sampling(), "sampled": rdk.Sampling(temperature=0.8, top_p=0.95)}


def main(
    spec_bench: Path,
    eagle: Annotated[Path | None, typer.Option(help="What train_drafter.py saved.")] = None,
) -> None:
    name, target, draft = (
        ("eagle", SMOL_135M, str(eagle)) if eagle else ("smol", SMOL_360M, SMOL_135M)
    )
    bundle, prompts = built(name, target, draft), stratified(spec_bench, 4)
    decoded = rdk.compare(
        bundle,
        limit=32,
        heads=["sketch", "pruned"],
        sizes=["25%"],
        by=["freq", "var", "mean", "blend"],
        decode=True,
    )
    sections = {"decoded": rows_of(decoded, source="built-in", tree=decoded.settings["tree"])}
    for label, sampling in SAMPLINGS.items():
        sweep = rdk.compare(
            bundle,
            prompts=prompts,
            heads=[*(name for name, head in HEADS.items() if head.usual), SvdRescore, Int4],
            sizes=SIZES,
            by=["freq", "var"],
            sampling=sampling,
        )
        sections[label] = rows_of(sweep, source="Spec-Bench")
        record(f"ablation_{name}", weights="real", target=target, **sections)


if __name__ == "__main__":
    typer.run(main)
