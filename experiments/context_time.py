"""What the context adds to a draft step on a GPU, with 1,024 or 8,192 tokens in every request.

A step is the kernel that extends each row's branch, and then states to top tokens. The weights
are random. The text has the word frequencies of a language, and so have the drafts, so that there
is much to match.
"""

from itertools import product
from typing import Any

import torch
import typer

from experiments.clock import added_microseconds
from experiments.common import record
from rdk.heads.boosted.boosted_head import BoostedHead
from rdk.heads.boosted.numbers import Numbers
from rdk.heads.head import guesses
from rdk.heads.sketch.fit import FittedSketch, SketchFitter
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.kernels.context import WINDOW, History
from rdk.output_layer import OutputLayer
from rdk.stats.moments import Moments

SHAPES = [(128_256, 4096, 1792)]  # V, d and the rank
# Requests, the rows of each, and whether those are one block's steps.
BATCHES = [(n, each, False) for n, each in [(1, 1), (1, 8), (8, 1), (64, 1), (32, 8)]]
BATCHES += [(1, 15, True), (16, 15, True)]
HOT, CANDIDATES = 1024, 256


def measure(
    sketch: SketchHead, boosted: BoostedHead, requests: int, each: int, is_block: bool, length: int
) -> dict[str, Any]:
    device, rows = sketch.output.device, requests * each
    history = History(requests, sketch.vocab_size, device)
    zipf = 1 / torch.arange(1, sketch.vocab_size + 1)
    for slot in range(requests):
        history.start(slot, zipf.multinomial(length, replacement=True).tolist())
    hidden = 50 * sketch.output.rows(zipf.multinomial(rows, replacement=True))
    slots, tokens = torch.arange(requests, device=device), torch.arange(rows, device=device) % 8
    branch = boosted.kernels.grow(None, tokens, None)
    picks = each + tokens.view(requests, each) if each > 1 else None

    k = 1 if is_block else each

    def with_context() -> object:
        grown = None if is_block else boosted.kernels.grow(branch, tokens, picks, each)
        context = history.context(slots, grown, is_block=is_block)
        return guesses(boosted.given(context), hidden, k)

    without = added_microseconds(lambda: guesses(sketch, hidden, k))
    both = added_microseconds(with_context)
    times = dict(sketch=without, boosted=both, added=both - without)
    return dict(tokens=length, requests=requests, rows=rows, is_block=is_block) | times


def heads(size: int, dim: int, rank: int) -> tuple[SketchHead, BoostedHead]:
    output = OutputLayer.of(torch.randn(size, dim, device="cuda", dtype=torch.bfloat16).mul_(0.02))
    fitter = SketchFitter(
        output, Moments.joint(torch.randn(2 * dim, dim).to(output.device, output.dtype))
    )
    fitted = FittedSketch(fitter.fit(rank), torch.randperm(size)[:HOT], CANDIDATES)
    return SketchHead(output, fitted), BoostedHead(output, fitted, Numbers(weights=[1.0] * 7))


def main() -> None:
    torch.manual_seed(0)
    results = []
    for size, dim, rank in SHAPES:
        sketch, boosted = heads(size, dim, rank)
        for batch, length in product(BATCHES, (1024, WINDOW)):
            times = measure(sketch, boosted, *batch, length)
            results.append(dict(V=size, d=dim, rank=rank) | times)
            print(results[-1], flush=True)
    record("context_time", weights="random", unit="µs", results=results)


if __name__ == "__main__":
    typer.run(main)
