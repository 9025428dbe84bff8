"""A real drafter's head and hidden states, saved for the experiments that need no model.

The head is fitted on a build's own text. Choices are made on the states of the tuning prompts, and
results are reported on those of the built-in unseen prompts and Spec-Bench.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
import typer
from torch import Tensor

import rdk
from experiments.common import OUT, TUNING
from rdk.corpus.sources import Reader, as_corpus
from rdk.decode.decoder import Decoder
from rdk.evaluate.prompts import choose_requests, encode_prompts
from rdk.evaluate.trace import Tracer
from rdk.heads.sketch.fit import FittedSketch, SketchFitter
from rdk.heads.sketch.tune import hot_order, widest_shape
from rdk.models.placement import LoadOptions, choose_device
from rdk.output_layer import OutputLayer
from rdk.stats.moments import Moments
from rdk.store.contents import statistics_of
from rdk.tensor_files import load_tensors, save_tensors

CALIBRATION, ANSWER, MOST = 100_000, 128, 65_536  # tokens, tokens, and states of one set


@dataclass(frozen=True)
class RealStates:
    """A token is known by its row of the head."""

    weight: Tensor
    order: Tensor  # of the rows, the likeliest first
    mean: Tensor
    covariance: Tensor
    tuning: Tensor  # in random order, like `unseen`
    unseen: Tensor
    first: Tensor  # the tuning prompts' states in the order of the answers, as a server meets them

    @classmethod
    def load(cls, name: str) -> Self:
        tensors, device = load_tensors(OUT / f"{name}.safetensors"), choose_device(None)
        return cls(**{key: tensor.to(device) for key, tensor in tensors.items()})

    @property
    def output(self) -> OutputLayer:
        return OutputLayer.of(self.weight)

    @cached_property
    def moments(self) -> Moments:
        return Moments(CALIBRATION, self.mean.double(), CALIBRATION * self.covariance.double())

    @cached_property
    def _fitter(self) -> SketchFitter:
        return SketchFitter(self.output, self.moments)

    def fitted(self, rank: int) -> FittedSketch:
        hot, candidates = widest_shape(self.output)
        return FittedSketch(self._fitter.fit(rank), self.order[:hot], candidates)


def top_rows(weight: Tensor, hidden: Tensor) -> Tensor:
    """By float32 logits, which do not tie as 16-bit ones do."""
    weight = weight.float()
    return torch.cat([(part.float() @ weight.T).argmax(1) for part in hidden.split(2048)])


def agreement(found: Tensor, wanted: Tensor) -> float:
    return 100 * float((found.to(wanted.device) == wanted).float().mean())


def _states(decoder: Decoder, *sets: list[Path]) -> Tensor:
    """At every depth of a draft, along the target's greedy answers. [] is the built-in set."""
    encoder, prompts = decoder.target.source.encoder, []
    for reader in (Reader(as_corpus(files)) for files in sets):
        requests = choose_requests(reader, None)
        prompts += encode_prompts(requests, reader, encoder, 1024, torch.empty(0))
    traces = sorted((i, own.drafter) for i, own in Tracer(decoder, ANSWER, 0).traces(prompts))
    states = torch.cat([own.transpose(0, 1).flatten(0, 1) for _, own in traces]).bfloat16()
    return states[states.any(1)]


def _sample(states: Tensor) -> Tensor:
    return states[torch.randperm(len(states), generator=torch.Generator().manual_seed(0))[:MOST]]


@torch.no_grad()
def main(name: str, target: str, draft: str, spec_bench: Path) -> None:
    bundle = rdk.build(target, OUT / name, draft=draft, tokens=CALIBRATION)
    decoder = Decoder.load(bundle, None, None, LoadOptions.choose())
    output, statistics = decoder.drafter.output, statistics_of(bundle)
    tuning = _states(decoder, [TUNING])
    tensors = {
        "weight": torch.cat([*output.chunks()]).bfloat16(),  # as it was published
        "order": hot_order(statistics, output),
        "mean": statistics.drafter.mean.float(),
        "covariance": statistics.drafter.variance.float(),
        "tuning": _sample(tuning),
        "unseen": _sample(_states(decoder, [], [spec_bench])),
        "first": tuning[:4096].clone(),
    }
    save_tensors(tensors, OUT / f"{name}.safetensors")


if __name__ == "__main__":
    typer.run(main)
