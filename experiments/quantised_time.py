"""A top-1 step on each quantised format of one head, on a GPU, with random weights and states."""

from collections.abc import Callable
from functools import partial

import torch

from experiments.clock import added_microseconds
from experiments.common import record
from experiments.formats import FORMATS, packed
from rdk.heads.sketch.quick import quick_fit
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.output_layer import OutputLayer
from rdk.serving.room import AUDITED

SIZE, DIM = 128_256, 4096


def main() -> None:
    plain = torch.randn(SIZE, DIM, device="cuda", dtype=torch.bfloat16).mul_(0.02)
    states, results = torch.randn(AUDITED, DIM).to(plain), []
    fitted = quick_fit(OutputLayer.of(plain), torch.randn(2 * DIM, DIM))
    for name in (None, *FORMATS):
        output = OutputLayer.of(packed(plain, name).read(plain.dtype) if name else plain)
        head = SketchHead(output, fitted)
        steps: dict[str, Callable[[], object]] = {
            f"rows_{rows}": partial(head.argmax, states[:rows]) for rows in (1, 16, 64)
        }
        steps |= {"audit": partial(output.logits, states)}
        times = {key: added_microseconds(step) for key, step in steps.items()}
        results.append({"format": name, "head_mb": SIZE * output.row_bytes / 1e6} | times)
        print(results[-1])
    record("quantised_time", weights="random", rank=fitted.setting.rank, results=results)


if __name__ == "__main__":
    main()
