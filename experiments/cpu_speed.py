"""Hidden states to top tokens on the CPU, in float32, on a real head that real_states.py saved."""

import itertools
import statistics
from functools import partial

import torch
import typer
from torch import Tensor

from experiments.common import record
from experiments.real_states import RealStates
from rdk.evaluate.timer import rounds
from rdk.heads.sketch.setting import safe_rank
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.linear import linear
from rdk.output_layer import OutputLayer


def top(weight: Tensor, hidden: Tensor, through_onednn: bool) -> Tensor:
    return (linear(hidden, weight) if through_onednn else hidden @ weight.T).argmax(1)


def main(name: str) -> None:
    real, results = RealStates.load(name), []
    weight = real.weight.float()
    head = SketchHead(OutputLayer.of(weight), real.fitted(safe_rank(weight.shape[1])))
    for threads, rows in itertools.product(sorted({1, torch.get_num_threads()}), (1, 8, 64)):
        torch.set_num_threads(threads)
        hidden = real.unseen[:rows].float()
        steps = [partial(top, weight, hidden, way) for way in (True, False)]
        times = rounds([partial(head.argmax, hidden), *steps], weight.device, torch.inf)
        sketch, *full = map(statistics.median, times)
        row = dict(threads=threads, rows=rows, sketch=sketch, full=min(full))
        results.append(row | {"ratio": min(full) / sketch})
        print(results[-1])
    instructions = torch.backends.cpu.get_cpu_capability().lower()
    about = dict(weights="real", drafter=name, setting=head.setting._asdict(), unit="µs")
    record(f"cpu_speed_{instructions}", **about, results=results)


if __name__ == "__main__":
    typer.run(main)
