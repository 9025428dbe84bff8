"""The figure in docs/results.md, from the results of ablation.py."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from experiments.common import RESULTS
from rdk.evaluate import plots
from rdk.evaluate.figures import styled, to_svg
from rdk.evaluate.intervals import Estimate
from rdk.evaluate.results import Comparison, Row

PANELS = {"smol": "SmolLM2-135M drafts for 360M", "eagle": "EAGLE drafts for SmolLM2-135M"}


def as_row(saved: dict[str, Any]) -> Row:
    retention = Estimate(saved["retention"], *saved["retention_interval"])
    return Row(
        saved["head"],
        None,
        saved["size"],
        round(1e6 * saved["cost"]),
        figures={"retention": retention},
    )


def main() -> None:
    with styled():
        figure = Figure((10, 6.4), layout="constrained", facecolor="white")
        grid = figure.subplots(2, 2, sharex=True, sharey="row")
        for panels, (name, title) in zip(grid, PANELS.items(), strict=True):
            results = json.loads((RESULTS / f"ablation_{name}.json").read_text())
            for axes, sampling in zip(panels, ("greedy", "sampled"), strict=True):
                rows = [as_row(row) for row in results[sampling] if row.get("map", "var") == "var"]
                plots.retention_against_cost(axes, Comparison(rows, "", {}))
                axes.set_title(f"{title}, {sampling}", fontsize=10)
                axes.label_outer()
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right center")
        (Path(__file__).parents[1] / "docs" / "ablation.svg").write_text(to_svg(figure))


if __name__ == "__main__":
    main()
