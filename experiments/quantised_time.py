"""A top-1 step on each quantised format of one head, on a GPU. The weights are random."""

from collections.abc import Callable
from functools import partial

import torch

from experiments.common import record
from experiments.formats import FORMATS, packed
from rdk.evaluate.timer import microseconds
from rdk.heads.sketch.quick import quick_fit
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.output_layer import OutputLayer
from rdk.serving.room import ROWS

SIZE, DIM = 128_256, 4096


def main() -> None:
    plain = torch.randn(SIZE, DIM, device="cuda", dtype=torch.bfloat16).mul_(0.02)
    states, results = torch.randn(ROWS, DIM).to(plain), []
    fitted = quick_fit(OutputLayer.of(plain))  # a step's time does not depend on the codes
    for name in (None, *FORMATS):
        output = OutputLayer.of(packed(plain, name).read(plain.dtype) if name else plain)
        head = SketchHead(output, fitted)
        steps: dict[str, Callable[[], object]] = {
            f"rows_{rows}": partial(head.topk, states[:rows], 1) for rows in (1, 16, 64)
        }
        steps |= {"audit": partial(output.logits, states)}
        times = {key: microseconds(step, plain.device) for key, step in steps.items()}
        results.append({"format": name, "head_mb": SIZE * output.row_bytes / 1e6} | times)
        print(results[-1])
    record("quantised_time", weights="random", rank=fitted.setting.rank, results=results)


if __name__ == "__main__":
    main()
