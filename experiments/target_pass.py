"""How much of `rdk build`'s pass over text is outside the target's own forward and head."""

import random
import tempfile
import time
from pathlib import Path

import torch
import typer

from experiments.common import record
from rdk.calibrate.given_text import pass_over_given_text
from rdk.corpus.builtin import builtin_prompts
from rdk.corpus.sources import Corpus, Reader
from rdk.drafters.pair import load_pair
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource
from rdk.progress import Tally, silent
from rdk.store.workspace import workspace


@torch.no_grad()
def main(model: str, tokens: int = 400_000, weights: str = "random") -> None:
    pair = load_pair(ModelSource(model), None, LoadOptions.choose("cuda", None))
    words = str([document.content for document in builtin_prompts()]).split()
    events: list[torch.cuda.Event] = []

    def mark(*_: object) -> None:
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()

    for module in (pair.target.model.base_model, pair.target.head):
        module.register_forward_pre_hook(mark)
        module.register_forward_hook(mark)
    with tempfile.TemporaryDirectory() as name:
        text = Path(name, "text.txt")
        text.write_text(" ".join(random.Random(0).choices(words, k=tokens)))
        for amount in (40_000, tokens):  # the first warms up
            calibration = pass_over_given_text(
                pair, Reader(Corpus([text])), amount, Tally(silent, "", None)
            )
            events.clear()
            with workspace(Path(name, str(amount))) as work:
                started = time.perf_counter()
                calibration.run(work)
                seconds = time.perf_counter() - started
    inside = sum(a.elapsed_time(b) for a, b in zip(events[::2], events[1::2], strict=True)) / 1000
    result = dict(tokens=tokens, seconds=seconds, outside_percent=100 * (1 - inside / seconds))
    print(result)
    record("target_pass", weights=weights, result=result)


if __name__ == "__main__":
    typer.run(main)
