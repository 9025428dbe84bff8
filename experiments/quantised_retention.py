"""A sketch of each quantised format of a real head, against that format's own top tokens."""

from dataclasses import replace

import torch
import typer

from experiments.common import record
from experiments.formats import FORMATS, packed
from experiments.real_states import RealStates, agreement, top_rows
from rdk.heads.head import top_tokens
from rdk.heads.sketch.fit import SketchFitter
from rdk.heads.sketch.setting import safe_rank
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.output_layer import OutputLayer


def main(name: str) -> None:
    real, results = RealStates.load(name), []
    plain, hidden = real.weight, real.unseen
    own = real.fitted(rank := safe_rank(plain.shape[1]))
    for kind in (None, *FORMATS):
        output = OutputLayer.of(packed(plain, kind).read(plain.dtype) if kind else plain)
        sketch = SketchFitter(output, real.moments).fit(rank)
        found = top_tokens(SketchHead(output, replace(own, sketch=sketch)), hidden)
        wanted = top_rows(torch.cat([*output.chunks()]), hidden)
        results.append({"format": kind, "same_as_full": agreement(found, wanted)})
        print(results[-1])
    about = dict(weights="real", drafter=name, states=len(hidden), setting=own.setting._asdict())
    record("quantised_retention", **about, results=results)


if __name__ == "__main__":
    typer.run(main)
