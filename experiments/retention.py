"""Retention of the default builds, on prompts that were used neither to calibrate nor to tune."""

from pathlib import Path

import typer

import rdk
from experiments.common import SMOL_135M, SMOL_360M, built, record, rows_of, stratified


def main(spec_bench: Path) -> None:
    results = []
    for name, draft, prompts in [
        ("smol", SMOL_135M, []),
        ("smol", SMOL_135M, [stratified(spec_bench, 10)]),
        ("smol-self", SMOL_360M, []),
    ]:
        bundle = built(name, SMOL_360M, draft)
        comparison = rdk.compare(bundle, prompts=prompts, heads=["sketch", "pruned"])
        labels = dict(
            draft=draft,
            source="Spec-Bench" if prompts else "built-in",
            sketch=str(rdk.open_bundle(bundle).manifest["sketch"]),
        )
        results += rows_of(comparison, categories=True, **labels)
        record("retention", weights="real", target=SMOL_360M, results=results)


if __name__ == "__main__":
    typer.run(main)
