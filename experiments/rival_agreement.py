"""How often each cheap head finds the full head's top token, on what real_states.py saved."""

import torch
import typer
from torch import Tensor

from experiments.common import record
from experiments.formats import packed
from experiments.real_states import RealStates, agreement, top_rows
from experiments.rivals import SvdRescore, full_rank, svd_sizes
from rdk.heads.head import top_tokens
from rdk.heads.sketch.setting import safe_rank
from rdk.heads.sketch.sketch_head import SketchHead


def tokens_of(real: RealStates) -> dict[str, Tensor]:
    (size, dim), hidden = real.weight.shape, real.unseen
    rank, fixed, picked = svd_sizes(size, dim)
    svd = SvdRescore(real.weight.float(), real.order[:fixed], rank, picked)
    in_map = real.order[: size // 4]
    return {
        "sketch": top_tokens(SketchHead(real.output, real.fitted(safe_rank(dim))), hidden),
        "map": in_map[top_rows(real.weight[in_map], hidden)],
        "fp8": top_rows(packed(real.weight, "fp8 by row").unpacked, hidden),
        "4-bit": top_rows(packed(real.weight, "nvfp4").unpacked, hidden),
        "2-bit": top_tokens(SketchHead(real.output, full_rank(real.output)), hidden),
        "svd": top_tokens(svd, hidden),
    }


@torch.no_grad()
def main(names: list[str]) -> None:
    results = []
    for name in names:
        real = RealStates.load(name)
        wanted = top_rows(real.weight, real.unseen)
        kept = {head: agreement(found, wanted) for head, found in tokens_of(real).items()}
        results.append({"drafter": name, "states": len(wanted)} | kept)
        print(results[-1])
    record("rival_agreement", weights="real", unit="%", results=results)


if __name__ == "__main__":
    typer.run(main)
