"""What each addition of the boosted head gains in accept length, for a greedy chain of 3.

Every head drafts against the same answers, so even small categories can be compared. The default
prompts are the model-written ones on which RDK's choices were made.
"""

from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor

import rdk
from experiments.common import TUNING, record
from rdk.heads.boosted.boosted_head import BoostedHead, ContextHead
from rdk.kernels.context import MATCHES


class Both(BoostedHead):
    additions = "restored+context"


class Seen(ContextHead):
    """With a bonus for a token that is in the context, though after no match."""

    BONUS = 0.5

    def score(self, hidden: Tensor, top_only: bool = False) -> tuple[Tensor, Tensor]:
        logits, ids = super().score(hidden, top_only)
        if (context := self._context) is not None:
            slots = context.slots.repeat_interleave(context.rows_each(len(ids)))
            text = context.tokens[slots].long()
            real = torch.arange(text.shape[1], device=text.device) < context.lengths[slots, None]
            seen = logits.new_zeros(len(ids), self.vocab_size).scatter_add_(1, text, real.float())
            logits[:, :-MATCHES] += self.BONUS * seen.gather(1, ids[:, :-MATCHES]).sign()
        return logits, ids


HEADS: dict[str, type[rdk.Head]] = {"both": Both, "seen": Seen}


def main(
    name: str,
    bundle: Path,
    prompts: Path = TUNING,
    heads: Annotated[str, typer.Option(help="Also `both` and `seen`.")] = "boosted",
) -> None:
    comparison = rdk.compare(
        bundle,
        prompts=prompts,
        heads=[HEADS.get(head, head) for head in heads.split(",")],
        decode=True,
        tree="3/1/4",
        max_new_tokens=128,
    )
    results = [
        {
            "head": row.head.lower(),
            "accept_length": row.figures["accept_length"].value,
            "gain": row.figures["accept_retention"].value - 100,
            "gain_by_category": {
                category: own["accept_retention"].value - 100
                for category, own in row.categories.items()
            },
        }
        for row in comparison.results
    ]
    print(*results, sep="\n")
    record(f"additions_{name}", weights="real", prompts=prompts.name, results=results)


if __name__ == "__main__":
    typer.run(main)
