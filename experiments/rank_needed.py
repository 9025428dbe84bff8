"""How the rank that a sketch needs grows with the width d, on what real_states.py saved."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from matplotlib.figure import Figure
from torch import Tensor

from experiments.common import RESULTS, record
from experiments.real_states import RealStates, agreement, top_rows
from rdk.evaluate import figures
from rdk.heads.sketch.quick import quick_fit
from rdk.heads.sketch.setting import safe_rank
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.kernels import RANK_STEP

KEPT = 99.5  # percent of the top tokens
app = typer.Typer()


def kept(head: SketchHead, hidden: Tensor, wanted: Tensor) -> dict[str, float]:
    """With every candidate rescored, and with those skipped that the top-1 path skips."""
    every, skipping = ([head.score(x, top) for x in hidden.split(4096)] for top in (False, True))

    def share(scored: list[tuple[Tensor, Tensor]]) -> float:
        return agreement(torch.cat([head.step.argmax(*x) for x in scored]), wanted)

    counts = torch.cat([logits[:, len(head.hot) :].isfinite().sum(1) for logits, _ in skipping])
    return dict(all=share(every), skipping=share(skipping), rescored=float(counts.float().mean()))


def curve(name: str) -> list[dict[str, Any]]:
    real, rows = RealStates.load(name), []
    sets = {"tuning": real.tuning, "unseen": real.unseen}
    wanted = {prompts: top_rows(real.weight, hidden) for prompts, hidden in sets.items()}
    dim, first_tokens = real.weight.shape[1], top_rows(real.weight, real.first)
    step = RANK_STEP * max(1, dim // 1024)
    for rank in range(step * round(dim / 5 / step), int(0.6 * dim), step):
        built = real.fitted(rank)
        quick = quick_fit(real.output, real.first, first_tokens, built.setting)
        fits = {"build": built, "auto": quick}
        for fit, prompts in (("build", "tuning"), ("build", "unseen"), ("auto", "unseen")):
            shares = kept(SketchHead(real.output, fits[fit]), sets[prompts], wanted[prompts])
            about = dict(drafter=name, d=dim, fit=fit, prompts=prompts, states=len(sets[prompts]))
            rows.append(about | {"rank": rank} | shares)
    return rows


def needed(rows: list[dict[str, Any]], path: str) -> float | None:
    """The share of d that keeps enough, or the least tried. Misses fall by a steady factor."""
    misses = np.minimum.accumulate([max(100 - row[path], 1e-3) for row in rows])
    shares = [row["rank"] / row["d"] for row in rows]
    share = np.interp(-np.log(100 - KEPT), -np.log(misses), shares, right=np.nan)
    return None if np.isnan(share) else float(share)


def grouped(rows: list[dict[str, Any]]) -> dict[tuple[str, str, str], list[dict[str, Any]]]:
    groups: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault((row["drafter"], row["fit"], row["prompts"]), []).append(row)
    return groups


@app.command()
def measure(names: list[str]) -> None:
    rows = [row for name in names for row in curve(name)]
    shares = [
        dict(zip(("drafter", "fit", "prompts"), key, strict=True))
        | {path: needed(own, path) for path in ("all", "skipping")}
        for key, own in grouped(rows).items()
    ]
    print(*shares, sep="\n")
    record("rank_needed", weights="real", kept=KEPT, needed=shares, results=rows)


@app.command()
def figure() -> None:
    groups = grouped(json.loads((RESULTS / "rank_needed.json").read_text())["results"])
    titles = {"all": "Every candidate rescored", "skipping": "The top-1 path, which skips some"}
    with figures.styled():
        drawing = Figure((9, 3.6), layout="constrained", facecolor="white")
        for axes, path in zip(drawing.subplots(1, 2, sharey=True), titles, strict=True):
            for (name, *which), rows in groups.items():
                shown = [row for row in rows if row[path] < 99.99]
                if which == ["build", "unseen"] and shown:
                    shares = [row["rank"] / row["d"] for row in shown]
                    label = f"{name}, d = {rows[0]['d']:,}"
                    axes.semilogy(shares, [100 - row[path] for row in shown], "o-", label=label)
            axes.axhline(100 - KEPT, color="grey", linestyle="--", label=f"{KEPT}% kept")
            axes.axvline(safe_rank(4096) / 4096, color="grey", linestyle=":", label="auto's rank")
            axes.set(title=titles[path], xlabel="rank ÷ d", ylabel="top tokens missed, %")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.label_outer()
        drawing.legend(*drawing.axes[0].get_legend_handles_labels(), loc="outside right center")
        (Path(__file__).parents[1] / "docs" / "rank.svg").write_text(figures.to_svg(drawing))


if __name__ == "__main__":
    app()
