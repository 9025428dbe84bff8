"""Hidden states to top tokens on a GPU: the sketch and its rivals, at the shapes of large models.

The sketch's time depends on its states. It is timed with the margins of a real drafter that
real_states.py saved, and with every candidate rescored and none shared, which is its worst case.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

from experiments.clock import added_microseconds
from experiments.common import record
from experiments.real_states import RealStates
from experiments.rivals import full_rank, svd_sizes
from experiments.widening import wider_sketch, wider_weight
from rdk.evaluate.cards import SHEETS
from rdk.heads.sketch.quick import quick_fit
from rdk.heads.sketch.setting import rank_near
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.kernels import ALL_UP_TO
from rdk.kernels.bars import bars
from rdk.kernels.project import project
from rdk.kernels.rescore import rescore
from rdk.kernels.scan import scan
from rdk.output_layer import OutputLayer

Steps = dict[str, Callable[[], object]]

SHAPES = [(128_256, 4096), (248_320, 5120), (248_320, 2560)]
ROWS, MAP, K = [1, 8, 16, 64, 256, 1024], 32_768, 8
# For each µs, from the data sheet of the H100 SXM: bytes, 16-bit operations and 8-bit ones.
READS, FLOPS, OPS = 1e6 * SHEETS["H100"][0], 1e6 * SHEETS["H100"][1], 1979e6


def rivals(weight: Tensor) -> Callable[[Tensor], Steps]:
    """None is charged for converting its states, nor the SVD for choosing and gathering rows."""
    (size, dim), fp8 = weight.shape, torch.float8_e4m3fn
    one, bytes_ = torch.ones((), device=weight.device), (weight * 50).to(fp8)
    nibbles = torch._convert_weight_to_int4pack(bytes_.view(torch.uint8)[:, ::2].contiguous(), 8)
    scales = weight.new_ones(dim // 128, size, 2)
    rank, fixed, picked = svd_sizes(size, dim)
    reduced = weight[:, :rank].contiguous()

    def steps(hidden: Tensor) -> Steps:
        small, short = hidden.to(fp8), hidden[:, :rank].contiguous()

        def top(rows: Tensor) -> Tensor:
            return (hidden @ rows.T).argmax(1)

        def top_k(rows: Tensor) -> object:
            return (hidden @ rows.T).float().softmax(1).topk(K)

        return {
            "full": partial(top, weight),
            "map": partial(top, weight[:MAP]),
            "fp8": lambda: torch._scaled_mm(
                small, bytes_.T, one, one, out_dtype=weight.dtype
            ).argmax(1),
            "4-bit": lambda: torch._weight_int4pack_mm(hidden, nibbles, 128, scales).argmax(1),
            "svd": lambda: (short @ reduced.T, top(weight[: fixed + picked])),
            "full_top_k": partial(top_k, weight),
            "map_top_k": partial(top_k, weight[:MAP]),
        }

    return steps


def stages(head: SketchHead, hidden: Tensor) -> Steps:
    op, (logits, ids) = head.step.operands, head.score(hidden)
    z, lifted = project(op, hidden, logits, ids)
    winners = scan(op, z)

    def choose_and_rescore(winners: Tensor) -> Tensor:
        bar = bars(op, winners, hidden, logits) if len(hidden) > ALL_UP_TO else None
        rescore(op, winners, bar, lifted, hidden, logits, ids)
        return head.step.argmax(logits, ids)

    return {
        "project": partial(project, op, hidden, logits, ids),
        "scan": partial(scan, op, z),
        "rescore": partial(choose_and_rescore, winners),
        "unprojected": lambda: choose_and_rescore(scan(op, z)),
    }


def floors(head: SketchHead, hidden: Tensor) -> dict[str, float]:
    """Each stage at the card's peak rate of bytes or of operations, whichever binds."""
    (rank, hot, _), rows, size, dim = head.setting, len(hidden), head.vocab_size, head.dim
    logits, ids = (x[:, hot:] for x in head.score(hidden, top_only=True))
    rescored = ids[logits.isfinite()]
    projecting = 2 * dim * (rank + hot) * max(1 / READS, rows / FLOPS)
    scanning = size * max((rank / 4 + 4) / READS, 2 * rank * rows / OPS)
    return {
        "rescored": len(rescored) / rows,
        "floor": projecting + scanning + 2 * dim * len(rescored.unique()) / READS,
        "4-bit_floor": size * dim * max(0.5 / READS, 2 * rows / FLOPS),
    }


def measure(real: RealStates, share: float, size: int, dim: int) -> list[dict[str, Any]]:
    rank, own_dim, results = rank_near(share, dim), real.weight.shape[1], []
    output = OutputLayer.of(weight := wider_weight(real.weight, size, dim))
    own = real.fitted(rank_near(share, own_dim))
    sketch = SketchHead(output, wider_sketch(own, size, dim, rank))
    two_bit = SketchHead(output, wider_sketch(full_rank(real.output), size, dim, dim))
    blind = quick_fit(output, setting=own.setting._replace(rank=rank))
    worst = SketchHead(output, replace(blind, sketch=replace(blind.sketch, error=torch.zeros(()))))
    others = rivals(weight)
    for rows in ROWS:
        hidden, noise = F.pad(real.unseen[:rows], (0, dim - own_dim)), 50 * weight[-rows:]
        steps: Steps = {
            "sketch": partial(sketch.argmax, hidden),
            "sketch_worst": partial(worst.argmax, noise),
            "sketch_top_k": partial(worst.topk, noise, K),
            "2-bit": stages(two_bit, hidden)["unprojected"],
        }
        steps |= others(noise) | stages(sketch, hidden)
        del steps["unprojected"]
        if rows > 64:  # torch's 4-bit kernel is made for few rows
            del steps["4-bit"]
        times = {name: added_microseconds(step) for name, step in steps.items()}
        results.append(dict(V=size, d=dim, rank=rank, rows=rows) | times | floors(sketch, hidden))
        print({name: round(value, 1) for name, value in results[-1].items()}, flush=True)
    return results


@torch.no_grad()
def main(name: str, other: str, share: float = 0.375, auto_share: float = 0.4375) -> None:
    """The ranks are shares of d. `auto_share` and the `other` drafter get the first shape."""
    torch.manual_seed(0)
    cases = [(name, share, shape) for shape in SHAPES]
    cases += [(name, auto_share, SHAPES[0]), (other, share, SHAPES[0])]
    results = [
        {"margins": drafter} | row
        for drafter, part, shape in cases
        for row in measure(RealStates.load(drafter), part, *shape)
    ]
    record("head_speed_cuda", weights="random", unit="µs", results=results)


if __name__ == "__main__":
    typer.run(main)
