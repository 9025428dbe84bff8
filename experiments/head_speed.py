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
import triton
import typer
from torch import Tensor

from experiments.clock import added_microseconds
from experiments.common import record
from experiments.real_states import RealStates
from experiments.rivals import full_rank, svd_sizes
from experiments.widening import wider_sketch, wider_weight
from rdk.evaluate.cards import SHEETS, Card
from rdk.heads.sketch.quick import quick_fit
from rdk.heads.sketch.setting import full_rank as full_rank_of
from rdk.heads.sketch.setting import rank_near, safe_rank
from rdk.heads.sketch.sketch_head import SketchHead, operands_of
from rdk.kernels import ALL_UP_TO
from rdk.kernels.bars import bars
from rdk.kernels.project import project
from rdk.kernels.rescore import rescore
from rdk.kernels.scan import scan
from rdk.output_layer import OutputLayer

Steps = dict[str, Callable[[], object]]

SHAPES = [(128_256, 4096), (248_320, 2560)]
ROWS, MAP, K = [1, 8, 16, 64, 256, 1024], 32_768, 8
EAGLE3 = 32_000, 4096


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
    card = Card.known_as(torch.cuda.get_device_name()) or Card.named("H100")
    reads, flops = (1e6 * rate for rate in SHEETS[card.name][:2])  # in 8 bits, twice the sums
    projecting = 2 * dim * (rank + hot) * max(1 / reads, rows / flops)
    scanning = size * max((rank / 4 + 4) / reads, rank * rows / flops)
    return {
        "rescored": len(rescored) / rows,
        "floor": projecting + scanning + 2 * dim * len(rescored.unique()) / reads,
        "4-bit_floor": size * dim * max(0.5 / reads, 2 * rows / flops),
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


def as_served(real: RealStates, size: int, dim: int) -> list[dict[str, Any]]:
    """`auto`'s head with no context: at full rank, refitted in that room, and exact."""
    own_dim, results = real.weight.shape[1], []
    real = replace(real, weight=real.weight[:size], order=real.order[real.order < size])
    output = OutputLayer.of(weight := wider_weight(real.weight, size, dim))
    blind = wider_sketch(quick_fit(real.output), size, dim, full_rank_of(dim))
    first, refitted, exact = (SketchHead(output, blind) for _ in range(3))
    fitted = wider_sketch(real.fitted(safe_rank(own_dim)), size, dim, safe_rank(dim))
    refitted.take(output, fitted, operands_of(output, fitted, full_rank_of(dim)).tensors())
    exact.sketch_pays = lambda rows, top_only: False
    for rows in sorted([*ROWS, 32, 128]):
        hidden, noise = F.pad(real.unseen[:rows], (0, dim - own_dim)), 50 * weight[-rows:]
        steps: Steps = {
            "first": partial(first.argmax, hidden),
            "refitted": partial(refitted.argmax, hidden),
            "refitted_top_k": partial(refitted.topk, hidden, K),
            "exact": partial(exact.argmax, noise),
            "full": partial(lambda states: (states @ weight.T).argmax(1), noise),
        }
        times = {name: added_microseconds(step) for name, step in steps.items()}
        results.append(dict(V=size, d=dim, rows=rows) | times)
        print({name: round(value, 1) for name, value in results[-1].items()}, flush=True)
    return results


def by_stage(real: RealStates, share: float) -> list[dict[str, Any]]:
    """To set one version of Triton beside another."""
    (size, dim), own_dim, results = SHAPES[0], real.weight.shape[1], []
    fitted = wider_sketch(real.fitted(rank_near(share, own_dim)), size, dim, rank_near(share, dim))
    sketch = SketchHead(OutputLayer.of(wider_weight(real.weight, size, dim)), fitted)
    for rows in (1, 16, 64):
        hidden = F.pad(real.unseen[:rows], (0, dim - own_dim))
        steps = {"sketch": partial(sketch.argmax, hidden)} | stages(sketch, hidden)
        times = {name: added_microseconds(step) for name, step in steps.items()}
        results.append(dict(rows=rows) | times)
        print({name: round(value, 1) for name, value in results[-1].items()}, flush=True)
    return results


@torch.no_grad()
def main(name: str, part: str = "rivals", share: float = 0.375) -> None:
    """The rank is a share of d. The other parts are `served` and `stages`."""
    torch.manual_seed(0)
    real, about = RealStates.load(name), dict(weights="random", margins=name, unit="µs")
    if part == "stages":
        record(f"head_stages_triton_{triton.__version__}", **about, results=by_stage(real, share))
    elif part == "served":
        rows = [row for shape in (SHAPES[0], EAGLE3) for row in as_served(real, *shape)]
        record("head_as_served", **about, results=rows)
    else:
        rows = [row for shape in SHAPES for row in measure(real, share, *shape)]
        record("head_speed_cuda", **about, results=rows)


if __name__ == "__main__":
    typer.run(main)
